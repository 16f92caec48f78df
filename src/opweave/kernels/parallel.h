// OpenMP, bound to the runtime that PyTorch loaded, whichever compiler builds the executor.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
int omp_get_max_threads();
int omp_get_num_procs();
int omp_in_parallel();
void omp_set_num_threads(int);
}

namespace opweave {

inline int thread_count() { return omp_in_parallel() ? 1 : omp_get_max_threads(); }

// Calls `body(part)` for each part, on the calling thread's team. Always the full team: OpenMP ends the threads that
// a smaller one leaves out. An exception that left the team would abort the process, so the first is thrown afterwards.
template <typename Body>
void in_parts(int64_t parts, Body body) {
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;  // Written only by the thread that sets has_failed.
  auto share = [&] {
    const int64_t first = parts > 1 ? omp_get_thread_num() : 0, threads = parts > 1 ? omp_get_num_threads() : 1;
    try {
      for (int64_t part = first; part < parts; part += threads) body(part);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  void (*volatile call)(void*) = [](void* data) { (*static_cast<decltype(share)*>(data))(); };  // One copy of `body`.
  parts > 1 ? GOMP_parallel(call, &share, 0, 0) : call(&share);
  if (failure) std::rethrow_exception(failure);
}

// Calls `body(begin, end)` over [0, count), on several threads if the items are worth it.
template <typename Body>
void in_parallel(int64_t count, int64_t elements_each, Body body) {
  const int64_t parts = count * elements_each < 16384 ? 1 : std::min<int64_t>(thread_count(), count);
  in_parts(parts, [&](int64_t part) { body(count * part / parts, count * (part + 1) / parts); });
}

}  // namespace opweave
