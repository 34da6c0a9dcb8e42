target_sources(jaxggml_cuda PRIVATE attend.cc)
