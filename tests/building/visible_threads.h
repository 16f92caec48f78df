// Gives the executor plain threads in the place of OpenMP's teams, whose barriers ThreadSanitizer cannot follow.
#pragma once

#include <thread>
#include <vector>

#define GOMP_parallel visible_parallel
#define omp_get_thread_num visible_thread_number
#define omp_get_num_threads visible_team_size
#define omp_in_parallel visible_is_in_team

inline thread_local int own_number = 0, own_team_size = 1;

extern "C" {
int omp_get_max_threads();
inline int visible_thread_number() { return own_number; }
inline int visible_team_size() { return own_team_size; }
inline int visible_is_in_team() { return own_team_size > 1; }

inline void visible_parallel(void (*body)(void*), void* data, unsigned threads, unsigned) {
  const int size = visible_is_in_team() ? 1 : threads ? threads : omp_get_max_threads();
  auto member = [=](int number) {
    const int number_before = own_number, size_before = own_team_size;
    own_number = number;
    own_team_size = size;
    body(data);
    own_number = number_before;
    own_team_size = size_before;
  };
  std::vector<std::jthread> others;
  for (int number = 1; number < size; ++number) others.emplace_back(member, number);
  member(0);
}
}
