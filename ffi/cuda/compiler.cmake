# Sets CMAKE_CUDA_COMPILER to a toolkit's nvcc, or else to the one that pyproject.toml asks for.

execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                OUTPUT_VARIABLE wheel_roots COMMAND_ERROR_IS_FATAL ANY)
list(TRANSFORM wheel_roots APPEND /nvidia/cu13)
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
             PATHS /usr/local/cuda ${wheel_roots} PATH_SUFFIXES bin)

# That nvcc looks for its runtime in lib64, but the wheels put it in lib.
# Once the flags are set, CMake no longer reads CUDAFLAGS itself.
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  string(APPEND CMAKE_CUDA_FLAGS " $ENV{CUDAFLAGS} -L${CMAKE_MATCH_1}/lib")
endif()
