// Lists of tensors that travel in a kernel's arguments, so that one launch serves them all.
#pragma once

#include "common/portable.h"

namespace fastdp::cuda {
namespace {

// As many as fit the 4 KB of arguments that every driver allows.
constexpr int kTableSize = 96;

template <class Tensor>
struct Table {
  Tensor tensors[kTableSize];
  int64_t first_task[kTableSize + 1];
  int count;

  FASTDP_INLINE int64_t tasks() const { return first_task[count]; }

  // The tensor that a task belongs to.
  FASTDP_INLINE int owner(int64_t task) const {
    int low = 0, high = count;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (first_task[middle] <= task) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// Calls body(table, index of its first tensor) for each table that the tensors fill.
template <class Tensor, class TasksOf, class Body>
void for_tables(const Tensor* tensors, int64_t N, const TasksOf& tasks_of, const Body& body) {
  for (int64_t first = 0; first < N; first += kTableSize) {
    Table<Tensor> table{};
    table.count = int(lesser(kTableSize, N - first));
    for (int n = 0; n < table.count; ++n) {
      table.tensors[n] = tensors[first + n];
      table.first_task[n + 1] = table.first_task[n] + tasks_of(table.tensors[n]);
    }
    body(table, first);
  }
}

}  // namespace
}  // namespace fastdp::cuda
