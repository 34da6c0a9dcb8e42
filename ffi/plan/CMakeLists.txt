# The step structs come from the package's declarations. Modules of an earlier build must not load.
set(write_steps "
import sys
sys.modules.update(_jaxggml_cpu=None, _jaxggml_cuda=None)
sys.path.insert(0, sys.argv[1])
import jaxlib.version
from jaxggml._core.plan import interface
interface.write(sys.argv[2])
print(*jaxlib.version.__version_info__, sep=',', end='')")
execute_process(
  COMMAND ${Python_EXECUTABLE} -B -c ${write_steps} ${PROJECT_SOURCE_DIR} ${JAXGGML_GENERATED}/steps
  OUTPUT_VARIABLE jaxlib_version COMMAND_ERROR_IS_FATAL ANY)
file(GLOB_RECURSE declarations CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/jaxggml/_ops/*.py
     ${PROJECT_SOURCE_DIR}/jaxggml/_core/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${declarations})

file(GLOB sources CONFIGURE_DEPENDS *.cc ../ops/*.cc)
add_library(jaxggml_plan OBJECT ${sources})
target_link_libraries(jaxggml_plan PUBLIC jaxggml_headers)
target_include_directories(jaxggml_plan SYSTEM PUBLIC ${jaxlib_dir}/include)
target_compile_definitions(jaxggml_plan PUBLIC "JAXGGML_JAXLIB_VERSION=${jaxlib_version}")
