// All that math/kernels.h declares, but the update.
#include "math/batch_norm.h"
#include "math/convolutions.h"
#include "math/depthwise.h"
#include "math/pointwise.h"
#include "math/products.h"
#include "math/softmax.h"
#include "math/twister.h"
