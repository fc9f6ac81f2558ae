"""Reduces FLOPs by applying each linear projection to the smaller of two operands."""

import dataclasses
import math

from einops.array_api import rearrange
from jax import Array

from lgffn_jax.compute.ops.reference import (
    FeatureMap,
    KeyTokens,
    LinearParams,
    ReferenceOps,
    Tokens,
)

MAX_UNFUSED_TOKENS_PER_KEY = 4
"""The ratio of query tokens to keys above which attention's projections are fused."""


@dataclasses.dataclass(frozen=True)
class FusedProjectionOps(ReferenceOps):
    """Ops that reassociate consecutive linear maps, to get the same results in fewer FLOPs."""

    def project_then_reduce(self, x: FeatureMap, projection: Array, reduction: Array) -> Array:
        """Multiplies `projection` into the `reduction` kernel instead of into every token.

        This is valid because both maps are linear.
        """
        ratio = len(reduction)
        fused_kernel = self.matmul(projection, rearrange(reduction, "i j c o -> c (i j o)"))
        kernel = rearrange(fused_kernel, "c (i j o) -> i j c o", i=ratio, j=ratio)
        return self.convolve(x, kernel, stride=ratio, padding=(0, 0))

    def projected_attention(
        self,
        x: Tokens,
        query_params: LinearParams,
        keys: KeyTokens,
        values: KeyTokens,
        out_params: LinearParams,
        num_heads: int,
    ) -> Tokens:
        """Multiplies W^Q into the keys and W^O into the values, if tokens far outnumber keys."""
        if x.shape[1] <= MAX_UNFUSED_TOKENS_PER_KEY * keys.shape[1]:
            return super().projected_attention(x, query_params, keys, values, out_params, num_heads)
        query_kernel, query_bias = query_params
        out_kernel, out_bias = out_params
        k, v = (rearrange(array, "b n (h d) -> b h n d", h=num_heads) for array in (keys, values))
        k = k / math.sqrt(k.shape[-1])
        fused_keys = k @ rearrange(query_kernel, "c (h d) -> h d c", h=num_heads)
        fused_values = v @ rearrange(out_kernel, "(h d) c -> h d c", h=num_heads)
        score_offsets = (k * query_bias.reshape(num_heads, 1, -1)).sum(-1)
        scores = x @ rearrange(fused_keys, "b h n c -> b c (h n)")
        weights = self.softmax(
            rearrange(scores, "b t (h n) -> b t h n", h=num_heads) + score_offsets[:, None]
        )
        return (
            weights.reshape(scores.shape) @ rearrange(fused_values, "b h n c -> b (h n) c")
            + out_bias
        )
