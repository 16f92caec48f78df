// OpenMP, bound to the runtime that PyTorch loaded, whichever compiler builds the executor.
#pragma once

#include <algorithm>
#include <cstdint>

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
int omp_get_max_threads();
void omp_set_num_threads(int);
}

namespace opweave {

// Calls `body(begin, end)` over [0, count), on the calling thread's team if the items are worth it.
template <typename Body>
void in_parallel(int64_t count, int64_t elements_each, Body body) {
  if (count * elements_each < 16384 || omp_get_max_threads() == 1) return body(0, count);
  auto share = [&] {
    const int64_t threads = omp_get_num_threads(), thread = omp_get_thread_num();
    body(count * thread / threads, count * (thread + 1) / threads);
  };
  GOMP_parallel([](void* data) { (*static_cast<decltype(share)*>(data))(); }, &share, 0, 0);
}

}  // namespace opweave
