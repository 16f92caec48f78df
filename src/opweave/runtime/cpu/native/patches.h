// A channels_last convolution is a matrix product over patches: a row per output pixel, which holds the
// input pixels under the kernel. On small images that beats repacking the weights for a direct kernel.
#pragma once

#include <cstring>

#include "parallel.h"

namespace opweave {

struct Patches {
  struct Axis {
    int64_t input, kernel, stride, padding;
    int64_t output() const { return (input + 2 * padding - kernel) / stride + 1; }
  };

  int64_t batch, channels;
  Axis y, x;

  int64_t rows() const { return batch * y.output() * x.output(); }
  int64_t columns() const { return y.kernel * x.kernel * channels; }

  // Then the image already is the matrix.
  bool are_pixels() const { return columns() == channels && y.stride * x.stride == 1 && y.padding + x.padding == 0; }

  void gather(const float* image, float* matrix) const {
    each_run([=](int64_t in_image, int64_t in_matrix, int64_t count) {
      in_image < 0 ? std::memset(matrix + in_matrix, 0, count * sizeof(float))
                   : std::memcpy(matrix + in_matrix, image + in_image, count * sizeof(float));
    });
  }

  // Adds to `image`.
  void scatter(const float* matrix, float* image) const {
    each_run([=](int64_t in_image, int64_t in_matrix, int64_t count) {
      if (in_image < 0) return;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) image[in_image + i] += matrix[in_matrix + i];
    });
  }

 private:
  // Calls `visit(offset in the image or -1 for padding, offset in the matrix, count)`. A thread takes whole samples.
  template <typename Visit>
  void each_run(Visit visit) const {
    const int64_t height = y.output(), width = x.output();
    in_parallel(batch, height * width * columns(), [&](int64_t begin, int64_t end) {
      int64_t at = begin * height * width * columns();
      auto run = [&](int64_t in_image, int64_t pixels) {
        if (pixels > 0) visit(in_image, at, pixels * channels);
        at += pixels * channels;
      };
      for (int64_t sample = begin; sample < end; ++sample) {
        for (int64_t pixel = 0; pixel < height * width; ++pixel) {
          const int64_t top = pixel / width * y.stride - y.padding, left = pixel % width * x.stride - x.padding;
          const int64_t before = std::clamp<int64_t>(-left, 0, x.kernel);
          const int64_t inside = std::clamp<int64_t>(x.input - left - before, 0, x.kernel - before);
          for (int64_t row = top; row < top + y.kernel; ++row) {
            const bool padded = row < 0 || row >= y.input;
            run(-1, before);
            run(padded ? -1 : ((sample * y.input + row) * x.input + left + before) * channels, inside);
            run(-1, x.kernel - before - inside);
          }
        }
      }
    });
  }
};

}  // namespace opweave
