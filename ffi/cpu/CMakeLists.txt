file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cc)
nanobind_add_module(_jaxggml_cpu NOMINSIZE ${sources})
target_link_libraries(_jaxggml_cpu PRIVATE jaxggml_plan)
set_source_files_properties(convert.cc elementwise.cc rope_store.cc ../search/kernels.cc
                            PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno")
# With exceptions, GCC 12 crashes on the inlined dot products.
set_source_files_properties(kernels.cc PROPERTIES COMPILE_OPTIONS -fno-exceptions)
install(TARGETS _jaxggml_cpu DESTINATION .)

# Compiles kernels.cc for one instruction set, with the flags that follow the name of its table.
function(add_instruction_set table)
  add_library(${table} OBJECT kernels.cc ../search/kernels.cc)
  target_link_libraries(${table} PRIVATE jaxggml_headers)
  target_compile_options(${table} PRIVATE -DJAXGGML_KERNELS=${table} ${ARGN})
  target_link_libraries(_jaxggml_cpu PRIVATE ${table})
endfunction()

add_instruction_set(kBaselineKernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(kAvx2Kernels -DJAXGGML_AVX2 -mavx2 -mfma -mf16c)
  add_instruction_set(kAvx512Kernels -DJAXGGML_AVX2 -DJAXGGML_AVX512 -mfma -mf16c -mbmi -mbmi2
                      -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  target_compile_definitions(_jaxggml_cpu PRIVATE JAXGGML_HAS_AVX2)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(kNeonKernels -DJAXGGML_NEON -march=armv8.2-a+dotprod)
  target_compile_definitions(_jaxggml_cpu PRIVATE JAXGGML_HAS_NEON)
endif()
