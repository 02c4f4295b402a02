# warpfold_export(NAME TARGETS target... SOURCES file...)
# warpfold_export(NAME TARGETS target... COMPILE argument...)
#
# Makes the static library NAME, with the header NAME.h, which needs only warpfold::runtime.
# SOURCES are those of a program that is given the library's path and then the targets, and passes
# them to export_library. COMPILE gives the arguments of `warpfold compile`; files among them are
# relative to the current source folder.
function(warpfold_export name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" "TARGETS;SOURCES;COMPILE")
  if(NOT given_TARGETS OR given_UNPARSED_ARGUMENTS OR (given_SOURCES AND given_COMPILE) OR
     NOT (given_SOURCES OR given_COMPILE))
    message(FATAL_ERROR "warpfold_export(${name}) takes TARGETS, and either SOURCES or COMPILE")
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${name}.export)
  set(library ${folder}/${name}.a)
  file(MAKE_DIRECTORY ${folder})

  if(given_SOURCES)
    set(program ${name}_exporter)
    add_executable(${program} ${given_SOURCES})
    target_link_libraries(${program} PRIVATE warpfold::warpfold)
    set(arguments ${library} ${given_TARGETS})
  else()
    set(program warpfold::program)
    list(TRANSFORM given_TARGETS PREPEND --target=)
    set(arguments compile ${given_COMPILE} ${given_TARGETS} --emit library -o ${library})
    list(GET given_COMPILE 0 what)
    cmake_path(ABSOLUTE_PATH what)
    if(EXISTS ${what})
      set(input ${what})
    endif()
  endif()
  add_custom_command(OUTPUT ${library} ${folder}/${name}.h COMMAND ${program} ${arguments}
                     DEPENDS ${program} warpfold::warpfold ${input}
                     WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMENT "Exporting ${name}" VERBATIM)
  add_custom_target(${name}_export DEPENDS ${library})

  add_library(${name} STATIC IMPORTED GLOBAL)
  set_target_properties(${name} PROPERTIES IMPORTED_LOCATION ${library})
  target_include_directories(${name} INTERFACE ${folder})
  target_link_libraries(${name} INTERFACE warpfold::runtime)
  add_dependencies(${name} ${name}_export)
endfunction()
