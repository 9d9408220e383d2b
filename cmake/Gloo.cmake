# Stands src/engine/comm/processes/gloo_declarations.h in for each header of Gloo that torch's headers include.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/gloo_shim/gloo/${header}.h
       CONTENT "#include \"engine/comm/processes/gloo_declarations.h\"\n")
endforeach()
target_include_directories(rankwise PRIVATE ${PROJECT_BINARY_DIR}/gloo_shim)
