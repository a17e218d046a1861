// Usage: restricted RESTRICTION PROGRAM [ARGUMENT...]

#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <string_view>

#include "kiln/tests/support/restrictions.h"

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  const rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  const std::string_view name = argv[1];
  if ((name == "mdwe" && kiln::DenyWriteExecute()) ||
      (name == "no-code" && kiln::RefuseMappings(PROT_EXEC)) ||
      (name == "kill-at-write" && kiln::KillAtFileCall(SYS_write)) ||
      (name == "kill-at-fsync" && kiln::KillAtFileCall(SYS_fsync))) {
    execvp(argv[2], argv + 2);
  }
  std::perror(argv[1]);
  return 1;
}
