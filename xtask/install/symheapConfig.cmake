# find_package(symheap) gives the targets symheap::symheap and symheap::static, and symheap_OSHRUN.
get_filename_component(_symheap_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(symheap_OSHRUN "${_symheap_prefix}/bin/oshrun")

if(NOT TARGET symheap::symheap)
  add_library(symheap::symheap SHARED IMPORTED)
  set_target_properties(symheap::symheap PROPERTIES
    IMPORTED_LOCATION "${_symheap_prefix}/lib/libsymheap.so.0"
    IMPORTED_SONAME "libsymheap.so.0"
    INTERFACE_INCLUDE_DIRECTORIES "${_symheap_prefix}/include")
  add_library(symheap::static STATIC IMPORTED)
  set_target_properties(symheap::static PROPERTIES
    IMPORTED_LOCATION "${_symheap_prefix}/lib/libsymheap.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_symheap_prefix}/include"
    INTERFACE_LINK_LIBRARIES "m;dl;pthread")
  # Pass the folder with -I, so that it precedes FindMPI's -isystem, which may have Open MPI's shmem.h.
  set_target_properties(symheap::symheap symheap::static PROPERTIES SYSTEM OFF)
endif()
unset(_symheap_prefix)
