target_sources(jaxggml_cuda PRIVATE attend.cc merge.cu pack.cu stream.cu tiled.cu)
