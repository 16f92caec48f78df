// What math/any_precision.h declares, for float64.
#define OPWEAVE_PRECISION f64

#include "math/columns.h"
#include "math/convolutions.h"
#include "math/depthwise.h"
#include "math/products.h"
#include "math/recurrences.h"
