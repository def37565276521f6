// The whole library. Each header holds the contract of its operators.
#pragma once

#include "attnkit/attention.h"
#include "attnkit/cache.h"
#include "attnkit/cache_rows.h"
#include "attnkit/context.h"
#include "attnkit/error.h"
#include "attnkit/merge.h"
#include "attnkit/mla_layer.h"
#include "attnkit/padding.h"
#include "attnkit/rope.h"
#include "attnkit/sparse_inputs.h"
#include "attnkit/sparse_mla.h"
#include "attnkit/tensor.h"
