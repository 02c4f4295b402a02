# The Python package. A build folder has it in python/, for PYTHONPATH.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind REQUIRED CONFIG)

set(package ${PROJECT_BINARY_DIR}/python/warpfold)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# The stable ABI applies only to a wheel for Python 3.12 or later.
nanobind_add_module(warpfold_python STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN warpfold ${sources})
target_link_libraries(warpfold_python PRIVATE warpfold warpfold_internal)
target_compile_definitions(warpfold_python PRIVATE WARPFOLD_VERSION="${PROJECT_VERSION}")
set_target_properties(warpfold_python PROPERTIES OUTPUT_NAME _core INSTALL_RPATH $ORIGIN/lib
                                                 LIBRARY_OUTPUT_DIRECTORY ${package})

file(GLOB_RECURSE scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/warpfold
     warpfold/*.py warpfold/py.typed)
file(GLOB_RECURSE old_links ${package}/*.py)
file(REMOVE ${old_links} ${package}/py.typed)
foreach(script IN LISTS scripts)
  cmake_path(GET script PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/warpfold/${script} ${package}/${script} SYMBOLIC)
endforeach()

# The package wraps the extension's functions, so the stub is made from one that has nothing else.
set(bare ${CMAKE_CURRENT_BINARY_DIR}/bare)
file(CONFIGURE OUTPUT ${bare}/warpfold/__init__.py CONTENT "__path__ = [r'${package}']\n")
nanobind_add_stub(warpfold_stub MODULE warpfold._core OUTPUT ${package}/_core.pyi INCLUDE_PRIVATE
                  PYTHON_PATH ${bare} DEPENDS warpfold_python)

if(SKBUILD)
  install(TARGETS warpfold_python DESTINATION warpfold)
  install(FILES ${package}/_core.pyi DESTINATION warpfold)
endif()
