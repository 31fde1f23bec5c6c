// The extension module, and what it knows of the process and the machine.
#include <pthread.h>
#include <sys/mman.h>

#include <fstream>
#include <sstream>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "parallel.h"

namespace luciola {
namespace {

bool is_forked_child = false;

// The module may first be loaded after the fork, so ask Linux as well as registering a handler.
bool forked_without_exec() {
  constexpr unsigned long kForkNoExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;
  std::string line, field;
  if (!std::getline(std::ifstream("/proc/self/stat"), line)) return false;
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < kFieldsBeforeFlags; ++i) fields >> field;
  unsigned long flags = 0;
  fields >> flags;
  return flags & kForkNoExec;
}

nb::list instruction_sets() {
  nb::list names;
#if defined(__x86_64__)
  unsigned a, b, features = 0, d;
  __get_cpuid(1, &a, &b, &features, &d);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C);
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    names.append("avx512");
  if (avx2) names.append("avx2");
#endif
  names.append("baseline");
  return names;
}

// Faulting fresh memory in 4 KiB at a time costs several times as much as writing it.
void prefer_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

int available_threads() {
  static nb::handle get_num_threads = nb::object(nb::module_::import_("torch").attr("get_num_threads")).release();
  return is_forked_child ? 1 : nb::cast<int>(get_num_threads());
}

}  // namespace luciola

#define LUCIOLA_DEFINE_MODULE(name) NB_MODULE(name, module)

LUCIOLA_DEFINE_MODULE(LUCIOLA_MODULE) {
  using namespace luciola;
  is_forked_child = forked_without_exec();
  pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
  module.def("instruction_sets", instruction_sets);
#if defined(__x86_64__)
  module.attr("is_amd") = bool(__builtin_cpu_is("amd"));
#else
  module.attr("is_amd") = false;
#endif
  module.def("threads", available_threads);
  module.def("prefer_huge_pages", prefer_huge_pages);
  for (auto bind : Bindings::all()) bind(module);
}
