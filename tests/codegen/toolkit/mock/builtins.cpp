// Stands for NVRTC's builtins. The mock NVRTC asks where this symbol came from.
extern "C" void mock_builtins() {}
