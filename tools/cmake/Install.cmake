# The CMake package, or the wheel's contents. Everything is found from the library's own folder, so
# the tree can be moved.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR warpfold/lib)
  set(CMAKE_INSTALL_BINDIR warpfold/bin)
  set(CMAKE_INSTALL_INCLUDEDIR warpfold/include)
endif()
include(GNUInstallDirs)
set(libraries ${CMAKE_INSTALL_LIBDIR})

file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(warpfold PROPERTIES INSTALL_RPATH $ORIGIN)
set_target_properties(warpfold_program PROPERTIES EXPORT_NAME program
                                                  INSTALL_RPATH $ORIGIN/${to_libraries})
set_target_properties(warpfold_runtime PROPERTIES EXPORT_NAME runtime)
install(TARGETS warpfold warpfold_runtime warpfold_program EXPORT warpfold
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/warpfold TYPE INCLUDE)

set(package ${libraries}/cmake/warpfold)
install(EXPORT warpfold NAMESPACE warpfold:: FILE warpfold-targets.cmake DESTINATION ${package})
write_basic_package_version_file(warpfold-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES tools/cmake/warpfold-config.cmake tools/cmake/WarpfoldExport.cmake
              ${PROJECT_BINARY_DIR}/warpfold-config-version.cmake DESTINATION ${package})

# AMD's math library, for hosts without ROCm. NVIDIA's comes with the toolkit, which a host needs.
find_file(WARPFOLD_OCML amdgcn/bitcode/ocml.bc HINTS ENV ROCM_PATH
          PATHS /opt/rocm /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
if(WARPFOLD_WITH_ROCM AND WARPFOLD_OCML)
  file(REAL_PATH ${WARPFOLD_OCML} ocml)
  install(FILES ${ocml} DESTINATION ${libraries}/warpfold/amdgcn/bitcode RENAME ocml.bc)
  install(FILES /usr/share/doc/rocm-device-libs/copyright DESTINATION ${libraries}/warpfold/amdgcn
          OPTIONAL)
endif()

# A wheel also carries the libraries that not every Linux has.
if(SKBUILD)
  foreach(name fmt boost_context protobuf-lite pthreadpool)
    find_library(WARPFOLD_BUNDLED_${name} ${name} REQUIRED)
    set(library ${WARPFOLD_BUNDLED_${name}})
    install(CODE "
      execute_process(COMMAND \"${CMAKE_OBJDUMP}\" -p \"${library}\" OUTPUT_VARIABLE headers)
      if(headers MATCHES \"SONAME +([^\\n]+)\")
        file(COPY_FILE \"${library}\" \"\${CMAKE_INSTALL_PREFIX}/${libraries}/\${CMAKE_MATCH_1}\")
      endif()")
  endforeach()
endif()
