// Loads builds of module.cc, as Python loads its extensions, and runs each.
// Usage: load_modules local|global working|misconfigured|exhausted MODULE...

#include <dlfcn.h>

#include <cstdio>
#include <string_view>
#include <vector>

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  const int scope = std::string_view(argv[1]) == "global" ? RTLD_GLOBAL : RTLD_LOCAL;
  const std::string_view kiln = argv[2];
  using Check = bool (*)(bool, bool);
  std::vector<Check> checks;
  for (int i = 3; i < argc; ++i) {
    void* const module = dlopen(argv[i], RTLD_NOW | scope);
    if (module == nullptr) {
      std::fprintf(stderr, "%s\n", dlerror());
      return 1;
    }
    checks.push_back(reinterpret_cast<Check>(dlsym(module, "CallsGoWhereTheyShould")));
  }
  for (const Check check : checks) {
    if (!check(kiln == "working", kiln == "exhausted")) return 1;
  }
  return 0;
}
