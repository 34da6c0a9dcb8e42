# Each name is a struct in types/, in the header of the same name in lower case.
set(JAXGGML_FORMATS
    F32 F16 BF16 F8_E4M3
    Q1_0 Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0
    Q2_K Q3_K Q4_K Q5_K Q6_K
    IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS
    TQ1_0 TQ2_0 MXFP4 NVFP4)
if(JAXGGML_ONLY_FORMATS)
  set(JAXGGML_FORMATS ${JAXGGML_ONLY_FORMATS})
endif()
set(JAXGGML_FORMATS ${JAXGGML_FORMATS} PARENT_SCOPE)

foreach(format IN LISTS JAXGGML_FORMATS)
  string(TOLOWER ${format} header)
  string(APPEND format_includes "#include \"formats/types/${header}.h\"\n")
  string(APPEND format_cases "    case ${format}::kId: return visitor(${format}{}), true;\n")
endforeach()
configure_file(list.h.in ${JAXGGML_GENERATED}/formats/list.h @ONLY)

set(codebooks ${PROJECT_SOURCE_DIR}/jaxggml/_core/formats/codebooks.py)
execute_process(COMMAND ${Python_EXECUTABLE} -P ${codebooks}
                OUTPUT_VARIABLE tables COMMAND_ERROR_IS_FATAL ANY)
file(CONFIGURE OUTPUT ${JAXGGML_GENERATED}/codebooks.h CONTENT "${tables}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${codebooks})
