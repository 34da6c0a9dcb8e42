# Turns the JAXGGML_CUDA setting into JAXGGML_CUDA_ARCHITECTURES: a list such as 80;90, or empty.

string(TOLOWER "${JAXGGML_CUDA}" setting)
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
             PATHS /usr/local/cuda PATH_SUFFIXES bin)

set(architectures "")
if(setting MATCHES "^(auto|on|)$")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  list(TRANSFORM cards REPLACE "\\." "")
  list(FILTER cards EXCLUDE REGEX "^[1-7][0-9]$")
  if(setting STREQUAL "on" AND NOT cards)
    set(architectures 80 90)
  elseif(setting STREQUAL "on" OR CMAKE_CUDA_COMPILER)
    set(architectures ${cards})
  endif()
elseif(NOT setting STREQUAL "off")
  string(REGEX REPLACE "[, ]+" ";" architectures "${setting}")
  list(TRANSFORM architectures REPLACE "^sm_|\\.|a$" "")
  foreach(architecture IN LISTS architectures)
    if(NOT architecture MATCHES "^[0-9]+$" OR architecture LESS 80)
      message(FATAL_ERROR "JAXGGML_CUDA must be auto, off, on, or architectures from 80 up such "
                          "as 80,90; got '${JAXGGML_CUDA}'")
    endif()
  endforeach()
endif()

if(architectures AND NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "JAXGGML_CUDA=${JAXGGML_CUDA} needs nvcc: put it on the PATH or set CUDA_HOME")
endif()
list(REMOVE_DUPLICATES architectures)
list(SORT architectures COMPARE NATURAL)
set(JAXGGML_CUDA_ARCHITECTURES ${architectures})
message(STATUS "jaxggml: CUDA architectures: [${architectures}]")

# Machine code for each, with Hopper's own instructions on Hopper.
list(TRANSFORM architectures REPLACE "^90$" "90a")
list(TRANSFORM architectures APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
