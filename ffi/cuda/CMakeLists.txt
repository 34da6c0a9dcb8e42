# These take longest to compile, so they come first.
function(add_matvec tokens exact)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/matvec_${tokens}_${exact}.cu)
  configure_file(matvec/kernel.cu.in ${source} @ONLY)
  # One jump finds a format's loop. A tree of branches would miss the instruction cache at each.
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS --jump-table-density=10)
  set(generated_sources ${generated_sources} ${source} PARENT_SCOPE)
endfunction()
add_matvec(4 false)
add_matvec(2 false)
add_matvec(1 false)
add_matvec(1 true)

foreach(width 16 8)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/small_batch_${width}.cu)
  configure_file(matmul/small_batch/kernel.cu.in ${source} @ONLY)
  # By default, ptxas hoists loads until the formats' loops spill.
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS -Xptxas=--register-usage-level=0)
  list(APPEND generated_sources ${source})
endforeach()

foreach(format IN LISTS JAXGGML_FORMATS)
  string(TOLOWER ${format} header)
  configure_file(format_kernels.cu.in ${header}.cu @ONLY)
  list(APPEND generated_sources ${CMAKE_CURRENT_BINARY_DIR}/${header}.cu)
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/module.cc)
add_library(jaxggml_cuda STATIC ${generated_sources} ${sources})
target_link_libraries(jaxggml_cuda PUBLIC jaxggml_headers)
target_include_directories(jaxggml_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(jaxggml_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
set_target_properties(jaxggml_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
set_source_files_properties(encode.cu rope/store.cu PROPERTIES COMPILE_OPTIONS --fmad=false)

nanobind_add_module(_jaxggml_cuda module.cc)
target_link_libraries(_jaxggml_cuda PRIVATE jaxggml_plan jaxggml_cuda)
list(JOIN JAXGGML_MACHINE_CODE "," machine_code)
list(JOIN JAXGGML_PTX "," ptx)
target_compile_definitions(_jaxggml_cuda PRIVATE "JAXGGML_MACHINE_CODE=${machine_code}"
                           "JAXGGML_PTX=${ptx}")
install(TARGETS _jaxggml_cuda DESTINATION .)
