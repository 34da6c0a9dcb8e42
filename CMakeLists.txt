cmake_minimum_required(VERSION 3.26)
project(jaxggml LANGUAGES CXX)

set(JAXGGML_CUDA auto CACHE STRING "auto, off, on, or architectures such as 80,90")
option(JAXGGML_CPU "Off leaves out the CPU kernels, for a quick compile check" ON)
set(JAXGGML_ONLY_FORMATS "" CACHE STRING "A subset of the formats, for a quick compile check")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(python_package_dir package variable)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import ${package}; print(${package}.__path__[0], end='')"
    OUTPUT_VARIABLE directory COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${directory} PARENT_SCOPE)
endfunction()

python_package_dir(jaxlib jaxlib_dir)
python_package_dir(nanobind nanobind_package)
find_package(nanobind CONFIG REQUIRED HINTS ${nanobind_package}/cmake)

set(JAXGGML_GENERATED ${PROJECT_BINARY_DIR}/generated)
add_subdirectory(ffi/formats)

add_library(jaxggml_headers INTERFACE)
target_include_directories(jaxggml_headers INTERFACE ffi ${JAXGGML_GENERATED})
# Vectors that are wider than a register only ever pass between inlined functions, so no ABI applies.
target_compile_options(jaxggml_headers INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-psabi>")

add_subdirectory(ffi/plan)

if(JAXGGML_CPU)
  add_subdirectory(ffi/cpu)
endif()

include(ffi/cuda/compiler.cmake)
include(ffi/cuda/architectures.cmake)
if(CMAKE_CUDA_ARCHITECTURES)
  enable_language(CUDA)
  add_subdirectory(ffi/cuda)
endif()
