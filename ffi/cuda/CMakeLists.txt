# These take longest to compile, so they come first.
foreach(tokens 4 2 1)
  configure_file(matvec/joint.cu.in joint_${tokens}.cu @ONLY)
  list(APPEND generated_sources ${CMAKE_CURRENT_BINARY_DIR}/joint_${tokens}.cu)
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
