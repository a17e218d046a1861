#ifndef KILN_OPS_FRONTENDS_LLAMA_ATTACH_H_
#define KILN_OPS_FRONTENDS_LLAMA_ATTACH_H_

// ggml's registry of one back end. It is opaque here, since the ggml may be of any version.
struct ggml_backend_reg;

// The only way into libkiln_ggml.so. If `backend` is the CPU's, and of the ggml that the plug-in
// was built for, this puts Kiln first among its extra buffer types and returns a registry with no
// devices. Otherwise it returns null. `library` is a handle of the library that holds `backend`.
// It may be called any number of times, from any thread.
extern "C" [[gnu::visibility("default")]] ggml_backend_reg* kiln_ggml_attach(
    void* library, ggml_backend_reg* backend);

#endif  // KILN_OPS_FRONTENDS_LLAMA_ATTACH_H_
