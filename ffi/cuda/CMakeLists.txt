foreach(format IN LISTS JAXGGML_FORMATS)
  string(TOLOWER ${format} header)
  configure_file(format_kernels.cu.in ${header}.cu @ONLY)
  list(APPEND format_sources ${CMAKE_CURRENT_BINARY_DIR}/${header}.cu)
endforeach()

add_library(jaxggml_cuda STATIC ${format_sources} card.cu encode.cu format_kernels.cc moe.cu
            rms_norm.cu rope_store.cu route.cu
            attention/areas.cc attention/attend.cc attention/merge.cu attention/pack.cu
            attention/stream.cu attention/tiled.cu
            matmul/copies.cc matmul/finish.cu matmul/fp8.cu matmul/group.cu matmul/matmul.cc
            matmul/pack.cu matmul/plan.cc matmul/small_batch/plan.cc matmul/tokens.cc
            matvec/joint.cu matvec/matvec.cc matvec/plan.cc soft_max/kernel.cu soft_max/plan.cc)
target_link_libraries(jaxggml_cuda PUBLIC jaxggml_headers)
target_include_directories(jaxggml_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(jaxggml_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
set_target_properties(jaxggml_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
set_source_files_properties(encode.cu rope_store.cu PROPERTIES COMPILE_OPTIONS --fmad=false)

nanobind_add_module(_jaxggml_cuda ../handlers/cuda_module.cc)
target_link_libraries(_jaxggml_cuda PRIVATE jaxggml_call jaxggml_cuda)
list(JOIN JAXGGML_MACHINE_CODE "," machine_code)
list(JOIN JAXGGML_PTX "," ptx)
target_compile_definitions(_jaxggml_cuda PRIVATE "JAXGGML_MACHINE_CODE=${machine_code}"
                           "JAXGGML_PTX=${ptx}")
install(TARGETS _jaxggml_cuda DESTINATION .)
