# The Python package. A build folder has it in python/, for PYTHONPATH.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind REQUIRED CONFIG)

set(package ${PROJECT_BINARY_DIR}/python/warpfold)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(warpfold_python NB_SUPPRESS_WARNINGS NB_DOMAIN warpfold ${sources})
target_link_libraries(warpfold_python PRIVATE warpfold warpfold_internal)
target_compile_definitions(warpfold_python PRIVATE WARPFOLD_VERSION="${PROJECT_VERSION}")
set_target_properties(warpfold_python PROPERTIES OUTPUT_NAME _core INSTALL_RPATH $ORIGIN/lib
                                                 LIBRARY_OUTPUT_DIRECTORY ${package})

file(GLOB scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/warpfold warpfold/*.py
     warpfold/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(script IN LISTS scripts)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/warpfold/${script} ${package}/${script} SYMBOLIC)
endforeach()
nanobind_add_stub(warpfold_stub MODULE warpfold._core OUTPUT ${package}/_core.pyi INCLUDE_PRIVATE
                  PYTHON_PATH ${PROJECT_BINARY_DIR}/python DEPENDS warpfold_python)

if(SKBUILD)
  install(TARGETS warpfold_python DESTINATION warpfold)
  install(FILES ${package}/_core.pyi DESTINATION warpfold)
endif()
