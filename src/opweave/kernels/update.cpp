// Apart from math.cpp, because it rounds each product as PyTorch's optimizers do.
#include "math/update.h"
