target_sources(jaxggml_cuda PRIVATE areas.cc attend.cc merge.cu pack.cu stream.cu tiled.cu)
