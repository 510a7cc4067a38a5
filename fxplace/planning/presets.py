"""Cost models for common GPUs, from their makers' data sheets. `benchmarks/published.py` holds them to real runs."""

from typing import NamedTuple

from fxplace.planning.costs import NO_LIMIT, DeviceRates, Link

# The shares of the data sheets' peaks that large kernels are assumed to reach.
_ATTENTION_SHARE = 0.4
_BANDWIDTH_SHARE = 0.8
_LAUNCHES_A_SECOND = 200_000
_HOST = DeviceRates(
    ops=500_000,
    calls=500_000,
    bytes=80e9,
    cached_bytes=80e9,
    matmul_bytes=80e9,
    matmul=1e12,
    half_matmul=1e12,
    convolution=8e11,
    attention=5e11,
    attention_rows=NO_LIMIT,
    transcendentals=1e10,
    draws=2e8,
    memory=2**40,
)


class Preset(NamedTuple):
    fp32_tflops: float
    half_tflops: float
    """Dense tensor-core rate."""
    memory_gb_s: float
    memory_gib: float
    peer_gb_s: float
    """One way."""
    host_gb_s: float
    network_gbit_s: float
    """Of one network card."""
    cards: int = 1
    """In a server."""
    matmul_share: float = 0.7
    """Of the peak, in a long run. Fitted for the A100, the H100 and the RTX 4090, and a guess for the others."""
    is_ampere_or_later: bool = True
    """The tensor cores then take bf16, and at half of their rate TF32, which convolutions use by default."""

    def devices(self, matmuls_use_tf32: bool = False) -> dict[str, DeviceRates]:
        single, half = self.fp32_tflops * 1e12, self.half_tflops * 1e12
        bandwidth = self.memory_gb_s * 1e9 * _BANDWIDTH_SHARE
        tf32 = half / 2 if self.is_ampere_or_later else single
        gpu = DeviceRates(
            ops=_LAUNCHES_A_SECOND,
            calls=_LAUNCHES_A_SECOND,
            bytes=bandwidth,
            cached_bytes=bandwidth,
            matmul_bytes=bandwidth,
            matmul=(tf32 if matmuls_use_tf32 else single) * self.matmul_share,
            half_matmul=half * self.matmul_share,
            convolution=tf32 * self.matmul_share,
            attention=single * _ATTENTION_SHARE,
            attention_rows=NO_LIMIT,
            transcendentals=single / 32,
            draws=bandwidth / 4,
            memory=self.memory_gib * 2**30,
        )
        return {"accelerator": gpu, "cpu": _HOST}

    def links(self) -> dict[str, Link]:
        return {
            "shared": Link(30e-6, 80e9),
            "peer": Link(20e-6, self.peer_gb_s * 1e9 * _BANDWIDTH_SHARE),
            "host": Link(20e-6, self.host_gb_s * 1e9 * _BANDWIDTH_SHARE),
            "network": Link(50e-6, card := self.network_gbit_s / 8 * 1e9 * _BANDWIDTH_SHARE),
            "server": Link(50e-6, card * self.cards),
        }


GPUS_A_SERVER = 8
PRESETS = {
    "h200-nvlink": Preset(67, 989, 4800, 140, 450, 64, 400, cards=8, matmul_share=0.65),
    "h100-nvlink": Preset(67, 989, 3350, 79, 450, 64, 400, cards=8, matmul_share=0.65),
    "h100-pcie": Preset(51, 756, 2000, 79, 64, 64, 200, matmul_share=0.6),
    "a100-nvlink": Preset(19.5, 312, 2039, 79, 300, 32, 200, cards=8, matmul_share=0.8),
    "a100-pcie": Preset(19.5, 312, 1935, 79, 32, 32, 100, matmul_share=0.75),
    "v100-nvlink": Preset(15.7, 125, 900, 31, 150, 16, 100, cards=4, is_ampere_or_later=False),
    "l4-pcie": Preset(30.3, 121, 300, 22, 32, 32, 25),
    "t4-pcie": Preset(8.1, 65, 320, 15, 16, 16, 25, is_ampere_or_later=False),
    "rtx4090-pcie": Preset(82.6, 165, 1008, 23, 16, 32, 10, matmul_share=0.95),
}
