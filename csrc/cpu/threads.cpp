#include "cpu/threads.h"

#include <exception>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fastdp::cpu {

void* allocate(int64_t bytes) { return operator new(bytes, std::align_val_t{64}); }
void release(void* memory) { operator delete(memory, std::align_val_t{64}); }

#ifdef _OPENMP

bool has_openmp() { return true; }

void run_tasks(int64_t tasks, int64_t work, int threads, TaskRange run, const void* context) {
  const int64_t wanted = lesser(lesser(threads, tasks), work / kWorkPerThread);
  if (wanted < 2 || omp_in_parallel()) return run(context, 0, tasks);
  std::exception_ptr failure;
  // The team keeps torch's size even if some of it idles: libgomp ends the threads it leaves out.
#pragma omp parallel num_threads(threads)
  {
    const int64_t team = lesser(wanted, omp_get_num_threads()), rank = omp_get_thread_num();
    try {
      if (rank < team) run(context, tasks * rank / team, tasks * (rank + 1) / team);
    } catch (...) {
#pragma omp critical(fastdp_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

#else

bool has_openmp() { return false; }

void run_tasks(int64_t tasks, int64_t, int, TaskRange run, const void* context) {
  run(context, 0, tasks);
}

#endif

}  // namespace fastdp::cpu
