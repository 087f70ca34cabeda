# find_package(NVSHMEM) defines NVSHMEM's targets and variables, which point to symheap.
include("${CMAKE_CURRENT_LIST_DIR}/../symheap/symheapConfig.cmake")
get_filename_component(NVSHMEM_LIB_DIR "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
get_filename_component(NVSHMEM_INCLUDE_DIR "${NVSHMEM_LIB_DIR}/../include" ABSOLUTE)
get_filename_component(NVSHMEM_BIN_DIR "${NVSHMEM_LIB_DIR}/../bin" ABSOLUTE)
find_package(CUDAToolkit QUIET)

foreach(_name nvshmem_host nvshmem_device nvshmem)
  if(NOT TARGET nvshmem::${_name})
    add_library(nvshmem::${_name} INTERFACE IMPORTED)
    set_target_properties(nvshmem::${_name} PROPERTIES
      INTERFACE_INCLUDE_DIRECTORIES "${NVSHMEM_INCLUDE_DIR};${CUDAToolkit_INCLUDE_DIRS};${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}"
      INTERFACE_LINK_LIBRARIES symheap::symheap)
  endif()
endforeach()
unset(_name)
