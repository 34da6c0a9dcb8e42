# Turns the JAXGGML_CUDA setting into two lists such as 80;90, JAXGGML_MACHINE_CODE and JAXGGML_PTX,
# and into CMAKE_CUDA_ARCHITECTURES. Without CUDA, they are empty.

string(TOLOWER "${JAXGGML_CUDA}" setting)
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
endif()

set(JAXGGML_MACHINE_CODE "")
set(JAXGGML_PTX "")
list(TRANSFORM architectures REPLACE "^sm_|\\." "")
list(SORT architectures COMPARE NATURAL)
foreach(architecture IN LISTS architectures)
  if(NOT architecture MATCHES "^([0-9]+)a?(-real|-virtual)?$" OR CMAKE_MATCH_1 LESS 80)
    message(FATAL_ERROR "JAXGGML_CUDA must be auto, off, on, or architectures from 80 up such "
                        "as 80,90; got '${JAXGGML_CUDA}'")
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-virtual")
    list(APPEND JAXGGML_MACHINE_CODE ${CMAKE_MATCH_1})
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-real")
    list(APPEND JAXGGML_PTX ${CMAKE_MATCH_1})
  endif()
endforeach()
list(REMOVE_DUPLICATES JAXGGML_MACHINE_CODE)
list(REMOVE_DUPLICATES JAXGGML_PTX)

if(architectures AND NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "JAXGGML_CUDA=${JAXGGML_CUDA} needs nvcc: put it on the PATH, set CUDA_HOME, "
                      "or build with pip's isolation, which fetches it")
endif()
message(STATUS "jaxggml: CUDA machine code: [${JAXGGML_MACHINE_CODE}], PTX: [${JAXGGML_PTX}]")

# Hopper's machine code has its own instructions, which no later card could take from PTX.
list(TRANSFORM JAXGGML_MACHINE_CODE APPEND "-real" OUTPUT_VARIABLE real)
list(TRANSFORM real REPLACE "^90-" "90a-")
list(TRANSFORM JAXGGML_PTX APPEND "-virtual" OUTPUT_VARIABLE virtual)
set(CMAKE_CUDA_ARCHITECTURES "")
list(APPEND CMAKE_CUDA_ARCHITECTURES ${real} ${virtual})
