# A project as it would be written for NVSHMEM: kernels in a shared library and in the program.
cmake_minimum_required(VERSION 3.20)
project(parts CXX CUDA)
find_package(NVSHMEM REQUIRED)
find_file(header nvshmemx.h PATHS ${NVSHMEM_INCLUDE_DIR} NO_DEFAULT_PATH REQUIRED)
set(CMAKE_CUDA_SEPARABLE_COMPILATION ON)

add_library(library SHARED part.cu)
target_compile_definitions(library PRIVATE PART=in_library)
target_link_libraries(library PRIVATE nvshmem::nvshmem_host nvshmem::nvshmem_device)

add_executable(parts main.cpp part.cu)
target_compile_definitions(parts PRIVATE PART=in_program)
target_link_libraries(parts library nvshmem::nvshmem_host nvshmem::nvshmem_device)
