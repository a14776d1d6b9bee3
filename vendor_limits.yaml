# Every vendor and architecture fact that gemm_backends acts on. docs/limits.md describes the format, and how to lay a
# file of your own over this one.
#
# m, n and k are the caller's: out[m, n] = a[m, k] @ b[n, k].T. Blocks and layouts see an operand as [rows, k].
format_version: 1

sources:
  measured: {measured: true, title: "run on an H100 SXM with cuBLASLt 13.1.0 and checked against float64"}
  measured_h200: {measured: true, title: "run on an H200 with cuBLASLt 13.1.0 and checked against float64"}
  cublas_manual: {measured: false, title: "NVIDIA cuBLAS manual, CUDA 13.1 to 13.3"}
  cuda_release_notes: {measured: false, title: "CUDA Toolkit release notes, 12.4 to 13.4 Update 1"}
  nvmath: {measured: false, title: "how nvmath-python 1.1, NVIDIA's own wrapper, calls cuBLASLt"}
  nvidia_specifications: {measured: false, title: "NVIDIA's H100 and H200 product specifications, dense rates"}
  cuda_guide: {measured: false, title: "CUDA's tables of compute capabilities, and what Triton 3.6 compiles for each"}
  amd_architectures: {measured: false, title: "AMD's tables of data types, and what Triton 3.6 compiles for each GPU"}
  hipblaslt_manual: {measured: false, title: "hipBLASLt's API reference, changelog and argument checks, 1.0 to 1.5"}
  hipblaslt_1_2:
    measured: false
    real_library: true
    title: "put to hipBLASLt 1.2.2 with no card: it chose and launched a kernel"
  hipblaslt_callers: {measured: false, title: "hipBLASLt's changelog and kernel lists, and how PyTorch and XLA call it"}
  hipblaslt_sources: {measured: false, title: "read in the sources of hipBLASLt and of rocRoller, its kernel generator"}
  hipblaslt_inferred: {measured: false, title: "inferred from hipBLASLt's sources and pull requests; not confirmed"}
  published_rates: {measured: false, title: "dense rates from public tables of specifications"}
  recalled_rates: {measured: false, title: "dense rates as a model recalled them from specifications; not checked"}
  aiter_tiles: {measured: false, title: "after the Triton tiles that AITER publishes (August 2026), cut down until none spills"}
  vllm_tiles: {measured: false, title: "after the Triton tiles that vLLM publishes for the L20 and the B200"}
  fitted: {measured: true, title: "fitted to timings, for a `speed` table that overrides the calibration"}
  assumed: {measured: false, title: "a cautious assumption"}

architectures:
  cpu:
    encodings: ocp
    source: assumed
  # Stands for every GPU that is not listed: the portable kernels, with FP8 converted in software.
  unknown:
    encodings: ocp
    shared_memory_kib: 64
    max_grid_warps: 67108863
    small_tiles: true
    source: assumed
  sm_80: &ampere
    title: A100
    encodings: ocp
    float32_dot: tf32x3
    shared_memory_kib: 163
    source: cuda_guide
  sm_86: {<<: *ampere, title: "A10, RTX 30", shared_memory_kib: 99}
  sm_89: &ada
    title: L4, L40S, RTX 40
    encodings: ocp
    converts: [float8_e4m3fn, float8_e5m2]
    multiplies: [float8_e4m3fn, float8_e5m2]
    float32_dot: tf32x3
    shared_memory_kib: 99
    tiles: ada
    source: cuda_guide
  sm_90:
    <<: *ada
    title: H100, H200
    shared_memory_kib: 227
    tensor_descriptors: true
    compiler_promotes: true
    hopper_kernels: true
    tiles: hopper
    source: measured
  sm_100: &blackwell
    <<: *ada
    title: B200
    four_bit: [mxfp4, nvfp4]
    scales_mxfp8: true
    tiles: blackwell
    shared_memory_kib: 227
    tensor_descriptors: true
  sm_103: {<<: *blackwell, title: B300}
  # An earlier Triton ends the process when it compiles for this one.
  sm_107: {<<: *blackwell, title: Rubin, since_triton: 3.8.0}
  sm_110: {<<: *blackwell, title: Thor}
  sm_120: {<<: *ada, title: "RTX 50, RTX PRO", four_bit: [mxfp4, nvfp4], scales_mxfp8: true}
  sm_121: {<<: *ada, title: GB10, four_bit: [mxfp4, nvfp4]}
  # AMD's conversions are left to software: what the instructions make of NaN and overflow has not been seen.
  gfx90a: &amd
    title: MI200
    encodings: ocp
    shared_memory_kib: 64
    # HIP counts a grid's threads in 32 bits, and a wavefront has up to 64.
    max_grid_warps: 67108863
    source: amd_architectures
  gfx942: &cdna
    <<: *amd
    title: MI300
    encodings: fnuz
    multiplies: [float8_e4m3fnuz, float8_e5m2fnuz]
    # Earlier versions swap the operands of the mixed MFMAs, and not their types.
    mixes_since_triton: 3.7.0
    tiles: cdna3
  gfx950:
    <<: *cdna
    title: MI350
    encodings: ocp
    multiplies: [float8_e4m3fn, float8_e5m2]
    four_bit: [mxfp4]
    scales_mxfp8: true
    tiles: cdna4
    shared_memory_kib: 160
  # It has e5m2 too, but Triton 3.6 cannot compile a product of the two encodings for it.
  gfx1200: &rdna4 {<<: *amd, title: RDNA4, multiplies: [float8_e4m3fn], tiles: rdna4}
  gfx1201: *rdna4
  # It has FP8 units, but Triton 3.6 does not use its tensor cores for a plain dot. Nor can it assemble a kernel
  # whose arguments fill all 32 of the registers that they are preloaded into.
  gfx1250: {<<: *amd, title: "", four_bit: [mxfp4, nvfp4], small_tiles: true, preloads_arguments: false}

# The portable GEMM takes the first entry that serves its arithmetic and its size, and `tune` tries the others.
# An entry after one that serves every size is for quantised outputs whose blocks that one does not hold.
tiles:
  modest:
    source: assumed
    entries:
      - {m: 16, n: 64, k: 64, warps: 4, stages: 3, swap: true, max_rows: 16, split_fill: 2}
      - {m: 64, n: 64, k: 64, warps: 4, stages: 3, swap: true, max_rows: 256, split_fill: 1}
      - {m: 128, n: 128, k: 32, warps: 8, stages: 2}
  hopper:
    source: measured_h200
    entries:
      - {m: 16, n: 64, warps: 4, stages: 6, swap: true, max_rows: 16, grouped: false, split_fill: 2}
      - {m: 32, n: 64, warps: 4, stages: 6, swap: true, max_rows: 32, grouped: false, split_fill: 2}
      - {m: 16, n: 128, warps: 4, stages: 3, swap: true, panels: [1, 2], max_rows: 12, min_fill: 2}
      - {m: 16, n: 64, warps: 4, stages: 4, swap: true, max_rows: 12, split_fill: 3}
      - {m: 16, n: 256, warps: 4, stages: 3, swap: true, panels: [1, 2], max_rows: 12}
      - {m: 32, n: 128, warps: 4, stages: 3, swap: true, panels: [1, 2], max_rows: 24, split_fill: 2}
      - {m: 32, n: 256, warps: 4, stages: 3, swap: true, panels: [1, 2], max_rows: 24, serves: &float8 [float8]}
      - {m: 64, n: 128, warps: 4, stages: 3, max_rows: 192, min_fill: 3, options: {maxnreg: 160}, scales_ahead: true,
         serves: *float8}
      # Given more registers, ptxas starts a dot before the last is promoted, and then spills.
      - &square {m: 128, n: 128, warps: 4, stages: 3, panels: [2, 1], min_fill: 1.2, options: {maxnreg: 232},
         grouped: false, serves: *float8}
      - &ahead {<<: *square, grouped: true, scales_ahead: true}
      - {<<: *ahead, n: 256, warps: 8, stages: 4, panels: [1, 2], min_fill: 0.6, options: {maxnreg: 224}, grouped: null}
      - {m: 64, n: 128, warps: 4, stages: 4, split_fill: 2, serves: *float8}
      - {m: 64, n: 128, warps: 4, stages: 4, panels: [1, 2], split_fill: 2, serves: *float8}
      - {m: 64, n: 64, warps: 4, stages: 6, swap: true, max_rows: 256, split_fill: 2, serves: [other]}
      - {m: 128, n: 128, warps: 8, stages: 4, serves: [other]}
  ada:
    source: vllm_tiles
    four_bit_warps: 8  # with no tensor memory, four would spill
    entries:
      - {m: 16, n: 64, warps: 4, stages: 4, swap: true, max_rows: 16, split_fill: 2}
      - {m: 32, n: 64, warps: 4, stages: 4, swap: true, max_rows: 32, split_fill: 2}
      - {m: 128, n: 128, warps: 8, stages: 3, min_fill: 2, serves: [float8, scaled]}
      - {m: 128, n: 128, k: 64, warps: 8, stages: 3, min_fill: 2, serves: [other]}
      - {m: 64, n: 64, warps: 4, stages: 3, split_fill: 1, serves: [float8, scaled]}
      - {m: 64, n: 64, k: 64, warps: 4, stages: 3, split_fill: 1, serves: [other]}
      - {m: 64, n: 256, warps: 8, stages: 2, panels: [1, 2], serves: *float8}
  blackwell:
    source: vllm_tiles
    entries:
      - {m: 16, n: 128, warps: 4, stages: 4, swap: true, max_rows: 16, split_fill: 2, options: {maxnreg: 255},
         serves: &every [float8, scaled, other]}
      - {m: 64, n: 128, warps: 8, stages: 4, swap: true, max_rows: 128, split_fill: 1, serves: *every}
      - {m: 128, n: 256, warps: 8, stages: 4, min_fill: 1, serves: [scaled]}
      - {m: 128, n: 128, warps: 8, stages: 4, split_fill: 1, serves: [float8, scaled]}
      - {m: 128, n: 64, warps: 8, stages: 4, serves: [other]}
      - {m: 64, n: 256, warps: 8, stages: 4, panels: [1, 2], serves: *float8}
  cdna3:
    source: aiter_tiles
    tuned_options: {waves_per_eu: [0, 1, 2, 4], kpack: [1, 2], matrix_instr_nonkdim: [16, 32]}
    entries:
      - {m: 16, n: 32, warps: 2, stages: 2, swap: true, max_rows: 16, split_fill: 4,
         options: &cdna3 {matrix_instr_nonkdim: 16, kpack: 2, waves_per_eu: 2}}
      - {m: 64, n: 64, warps: 4, stages: 2, max_rows: 128, split_fill: 2, options: *cdna3}
      - {m: 128, n: 128, warps: 8, stages: 2, min_fill: 1, options: *cdna3, serves: *float8}
      - {m: 128, n: 64, warps: 4, stages: 2, split_fill: 2, options: *cdna3, serves: *float8}
      - {m: 128, n: 128, k: 64, warps: 8, stages: 2, options: *cdna3, serves: [other]}
      - {m: 64, n: 256, warps: 8, stages: 2, panels: [1, 2], options: *cdna3, serves: *float8}
  cdna4:
    source: aiter_tiles
    tuned_options: {waves_per_eu: [0, 1, 2, 4], matrix_instr_nonkdim: [16, 32]}
    entries:
      - {m: 16, n: 32, warps: 2, stages: 3, swap: true, max_rows: 16, split_fill: 4, serves: *every,
         options: &cdna4 {matrix_instr_nonkdim: 16, waves_per_eu: 2}}
      - {m: 32, n: 64, warps: 4, stages: 3, swap: true, max_rows: 32, split_fill: 2, options: *cdna4, serves: *every}
      - {m: 64, n: 64, warps: 4, stages: 3, max_rows: 256, split_fill: 2, options: *cdna4, serves: *every}
      - {m: 128, n: 256, warps: 8, stages: 2, panels: [1, 2], min_fill: 1, options: *cdna4, serves: *float8}
      - {m: 128, n: 128, warps: 8, stages: 2, split_fill: 1, options: *cdna4, serves: [float8, scaled]}
      - {m: 128, n: 128, k: 64, warps: 8, stages: 2, panels: [1, 2], options: *cdna4, serves: [other]}
      - {m: 64, n: 256, warps: 8, stages: 2, panels: [1, 2], options: *cdna4, serves: *float8}
  rdna4:
    source: aiter_tiles
    four_bit_k: 32  # it spills at 64
    tuned_options: {waves_per_eu: [0, 2, 4, 8]}
    entries:
      - {m: 16, n: 64, warps: 4, stages: 2, swap: true, max_rows: 32, split_fill: 4}
      - {m: 128, n: 64, warps: 8, stages: 2, min_fill: 1, options: {waves_per_eu: 2}, serves: *float8}
      - {m: 64, n: 64, k: 64, warps: 8, stages: 2, split_fill: 2}

# A device is the card of its architecture with the longest of `names` in its own name. An architecture's first card
# stands for it when no device is at hand.
cards:
  H100 SXM:
    architecture: sm_90
    names: [H100 80GB HBM3, H100 SXM]
    fp8_tflops: 1979
    bf16_tflops: 989
    bandwidth_gb_s: 3350
    multiprocessors: 132
    source: nvidia_specifications
  H100 PCIe:
    architecture: sm_90
    names: [H100 PCIe]
    fp8_tflops: 1513
    bf16_tflops: 756
    bandwidth_gb_s: 2000
    multiprocessors: 114
    source: nvidia_specifications
  H100 NVL:
    architecture: sm_90
    names: [H100 NVL]
    fp8_tflops: 1671
    bf16_tflops: 835
    bandwidth_gb_s: 3900
    multiprocessors: 132
    source: nvidia_specifications
  H200 SXM:
    architecture: sm_90
    names: [NVIDIA H200]
    fp8_tflops: 1979
    bf16_tflops: 989
    bandwidth_gb_s: 4800
    multiprocessors: 132
    source: nvidia_specifications
  H200 NVL:
    architecture: sm_90
    names: [NVIDIA H200 NVL]
    fp8_tflops: 1671
    bf16_tflops: 835
    bandwidth_gb_s: 4800
    multiprocessors: 132
    source: nvidia_specifications
  # Rates are dense, with float32 accumulation, which halves a GeForce card's.
  L40S:
    architecture: sm_89
    names: [L40S]
    fp8_tflops: 733
    bf16_tflops: 362
    bandwidth_gb_s: 864
    multiprocessors: 142
    source: recalled_rates
  L40:
    architecture: sm_89
    names: [L40]
    fp8_tflops: 362
    bf16_tflops: 181
    bandwidth_gb_s: 864
    multiprocessors: 142
    source: recalled_rates
  L20:
    architecture: sm_89
    names: [L20]
    fp8_tflops: 239
    bf16_tflops: 119.5
    bandwidth_gb_s: 864
    multiprocessors: 92
    source: recalled_rates
  L4:
    architecture: sm_89
    names: [L4]
    fp8_tflops: 242
    bf16_tflops: 121
    bandwidth_gb_s: 300
    multiprocessors: 58
    source: recalled_rates
  RTX 6000 Ada:
    architecture: sm_89
    names: [RTX 6000 Ada, RTX 6000 Ada Generation]
    fp8_tflops: 728
    bf16_tflops: 364
    bandwidth_gb_s: 960
    multiprocessors: 142
    source: recalled_rates
  RTX 4090:
    architecture: sm_89
    names: [RTX 4090]
    fp8_tflops: 330
    bf16_tflops: 165
    bandwidth_gb_s: 1008
    multiprocessors: 128
    source: recalled_rates
  RTX 4080:
    architecture: sm_89
    names: [RTX 4080]
    fp8_tflops: 195
    bf16_tflops: 97.5
    bandwidth_gb_s: 717
    multiprocessors: 76
    source: recalled_rates
  B200:
    architecture: sm_100
    names: [NVIDIA B200]
    fp8_tflops: 4500
    bf16_tflops: 2250
    bandwidth_gb_s: 8000
    multiprocessors: 148
    source: published_rates
  GB200:
    architecture: sm_100
    names: [GB200]
    fp8_tflops: 5000
    bf16_tflops: 2500
    bandwidth_gb_s: 8000
    multiprocessors: 152
    source: recalled_rates
  B300:
    architecture: sm_103
    names: [B300]
    fp8_tflops: 4500
    bf16_tflops: 2250
    bandwidth_gb_s: 8000
    multiprocessors: 148
    source: recalled_rates
  GB300:
    architecture: sm_103
    names: [GB300]
    fp8_tflops: 5000
    bf16_tflops: 2500
    bandwidth_gb_s: 8000
    multiprocessors: 152
    source: recalled_rates
  Rubin:
    architecture: sm_107
    names: [Rubin, VR200]
    fp8_tflops: 17500
    bf16_tflops: 4000
    bandwidth_gb_s: 22000
    multiprocessors: 224
    source: recalled_rates
  Thor:
    architecture: sm_110
    names: [Thor, Jetson Thor, T5000]
    fp8_tflops: 517
    bf16_tflops: 258
    bandwidth_gb_s: 273
    multiprocessors: 20
    source: recalled_rates
  RTX 5090:
    architecture: sm_120
    names: [RTX 5090]
    fp8_tflops: 419
    bf16_tflops: 209.5
    bandwidth_gb_s: 1792
    multiprocessors: 170
    source: recalled_rates
  RTX 5080:
    architecture: sm_120
    names: [RTX 5080]
    fp8_tflops: 225
    bf16_tflops: 112.6
    bandwidth_gb_s: 960
    multiprocessors: 84
    source: recalled_rates
  RTX 5070 Ti:
    architecture: sm_120
    names: [RTX 5070 Ti]
    fp8_tflops: 176
    bf16_tflops: 88
    bandwidth_gb_s: 896
    multiprocessors: 70
    source: recalled_rates
  RTX PRO 6000:
    architecture: sm_120
    names: [RTX PRO 6000, RTX PRO 6000 Blackwell]
    fp8_tflops: 1008
    bf16_tflops: 504
    bandwidth_gb_s: 1792
    multiprocessors: 188
    source: recalled_rates
  GB10:
    architecture: sm_121
    names: [GB10, DGX Spark]
    fp8_tflops: 250
    bf16_tflops: 125
    bandwidth_gb_s: 273
    multiprocessors: 48
    source: recalled_rates
  MI300X:
    architecture: gfx942
    names: [MI300X]
    fp8_tflops: 2614
    bf16_tflops: 1307
    bandwidth_gb_s: 5300
    multiprocessors: 304
    source: published_rates
  MI300A:
    architecture: gfx942
    names: [MI300A]
    fp8_tflops: 1961
    bf16_tflops: 981
    bandwidth_gb_s: 5300
    multiprocessors: 228
    source: recalled_rates
  MI325X:
    architecture: gfx942
    names: [MI325X]
    fp8_tflops: 2614
    bf16_tflops: 1307
    bandwidth_gb_s: 6000
    multiprocessors: 304
    source: recalled_rates
  MI350X:
    architecture: gfx950
    names: [MI350X]
    fp8_tflops: 4614
    bf16_tflops: 2307
    bandwidth_gb_s: 8000
    multiprocessors: 256
    source: published_rates
  MI355X:
    architecture: gfx950
    names: [MI355X]
    fp8_tflops: 5033
    bf16_tflops: 2517
    bandwidth_gb_s: 8000
    multiprocessors: 256
    source: published_rates
  # HIP counts each pair of RDNA's compute units as one multiprocessor.
  RX 9060 XT:
    architecture: gfx1200
    names: [RX 9060 XT]
    fp8_tflops: 205
    bf16_tflops: 103
    bandwidth_gb_s: 320
    multiprocessors: 16
    source: recalled_rates
  RX 9070 XT:
    architecture: gfx1201
    names: [RX 9070 XT]
    fp8_tflops: 389
    bf16_tflops: 195
    bandwidth_gb_s: 640
    multiprocessors: 32
    source: recalled_rates
  RX 9070:
    architecture: gfx1201
    names: [RX 9070]
    fp8_tflops: 289
    bf16_tflops: 145
    bandwidth_gb_s: 640
    multiprocessors: 28
    source: recalled_rates
  R9700:
    architecture: gfx1201
    names: [R9700, AI PRO R9700]
    fp8_tflops: 383
    bf16_tflops: 191
    bandwidth_gb_s: 640
    multiprocessors: 32
    source: recalled_rates
  # Only ranks the routes on a card that is not listed.
  unknown:
    architecture: unknown
    names: []
    fp8_tflops: 400
    bf16_tflops: 200
    bandwidth_gb_s: 1000
    multiprocessors: 100
    source: assumed

# What may be typed for a device, besides the keys of `architectures` and the cards above. An architecture that is only
# here is planned for as `unknown`.
device_names:
  sm_50: []
  sm_52: []
  sm_53: []
  sm_60: [P100]
  sm_61: [P4, P40]
  sm_62: []
  sm_70: [V100]
  sm_72: []
  sm_75: [T4]
  sm_80: [A30, A100, A800]
  sm_86: [A10, A10G, A40, RTX A6000, RTX 3080, RTX 3090]
  sm_87: []
  sm_88: []
  sm_89: [RTX 4060, RTX 4060 Ti, RTX 4070, RTX 4070 SUPER, RTX 4070 Ti, RTX 4070 Ti SUPER, RTX 4080 SUPER, RTX 4090 D,
          RTX 4000 Ada, RTX 4500 Ada, RTX 5000 Ada]
  sm_90: [H20, H800, GH200]
  sm_100: [B100]
  sm_101: []
  sm_120: [RTX 5060, RTX 5060 Ti, RTX 5070, RTX 5090 D, RTX PRO 4000, RTX PRO 4500, RTX PRO 5000]
  gfx900: []
  gfx906: [MI50]
  gfx908: [MI100]
  gfx90a: [MI210, MI250, MI250X]
  gfx940: []
  gfx941: []
  gfx942: [MI300, MI308X]
  gfx950: [MI350]
  gfx1010: []
  gfx1030: []
  gfx1031: []
  gfx1032: []
  gfx1100: [RX 7900 XTX]
  gfx1101: []
  gfx1102: []
  gfx1103: []
  gfx1150: []
  gfx1151: []
  gfx1201: [RX 9070 GRE]

# How a grid of scales lies in memory: densely, after rounding the grid up to `multiples`. A tiled layout lists
# the digits of a scale's offset, slowest first: row/32%4 is (row // 32) % 4.
scale_layouts:
  compact: {order: row_major, multiples: [1, 1]}
  transposed: {order: column_major, multiples: [1, 1]}
  padded_1x4: {order: row_major, multiples: [1, 4]}
  # Transformer Engine's rowwise and columnwise MXFP8 scales.
  padded_128x4: {order: row_major, multiples: [128, 4]}
  padded_4x128: {order: row_major, multiples: [4, 128]}
  # cuBLASLt's, for the same two.
  tiled_128x4: {order: tiled, multiples: [128, 4], digits: [row/128, column/4, row%32, row/32%4, column%4]}
  tiled_4x128: {order: tiled, multiples: [4, 128], digits: [column/128, row/4, column%32, column/32%4, row%4]}
  # hipBLASLt's pre-swizzled one on gfx950.
  tiled_32x8: {order: tiled, multiples: [32, 8], digits: [row/32, column/8, column%4, row%16, column/4%2, row/16%2]}
  # hipBLASLt's on gfx1250.
  strips_of_4: {order: tiled, multiples: [1, 4], digits: [column/4, row, column%4]}

libraries:
  cublaslt:
    # Assumed when planning for an architecture by name. Versions are the library's own, not the toolkit's.
    default_version: 13.1.0
    targets:
      sm_90:
        # Of every address, and of the distance between rows.
        alignment_bytes: 16
        workspace_bytes: 33554432
        max_extent: 2147483647
        source: cublas_manual
        scale_modes:
          scalar: {number: 0, block: [-1, -1], dtype: float32, layout: compact, source: measured}
          outer_vector: {number: 3, block: [1, -1], dtype: float32, layout: compact, source: measured}
          vector_128: {number: 4, block: [1, 128], dtype: float32, layout: transposed, source: measured}
          # The library steps through this grid in fours. Given an unpadded one it returns wrong numbers and success.
          block_128x128: {number: 5, block: [128, 128], dtype: float32, layout: padded_1x4, source: measured}
        # `measured` covers everything but `since`, which follows the manual and the headers.
        products:
          tensorwise:
            # Given more, the library splits K where that is up to 16% slower.
            small_workspace: {max_m: 512, bytes: 1048576}
            batches: {scales: shared, source: measured_h200}
            <<: &fp8
              scale_modes: [scalar, scalar]
              # Earlier versions add a bias wrongly when m or n is 1, and cache MXFP8 and scalar scales as one.
              since: 12.8.4
              multiples: {m: 1, n: 8, k: 16}
              type_pairs:
                - [float8_e4m3fn, float8_e4m3fn]
                - [float8_e4m3fn, float8_e5m2]
                - [float8_e5m2, float8_e4m3fn]
              # Each output type, with the bias types that its epilogue takes.
              outputs: {bfloat16: [bfloat16], float16: [float16], float32: [bfloat16]}
              # The output types that can be added to. For a 16-bit one the library rounds the product, then the sum.
              accumulates: [float32]
              fast_accumulation: true
              source: measured
          rowwise:
            <<: *fp8
            scale_modes: [outer_vector, outer_vector]
            since: 12.9.0
          blockwise: &blocks
            <<: *fp8
            scale_modes: [vector_128, block_128x128]
            since: 12.9.0
            multiples: {m: 4, n: 8, k: 16}
            fast_accumulation: false
          1x128_1x128:
            <<: *blocks
            scale_modes: [vector_128, vector_128]
          128x128_1x128:
            <<: *blocks
            scale_modes: [block_128x128, vector_128]
            multiples: {m: 1, n: 8, k: 16}
          # Unscaled: what the `widen` backend multiplies with.
          bf16: &bf16
            <<: *fp8
            scale_modes: null
            type_pairs: [[bfloat16, bfloat16]]
            outputs: {bfloat16: [bfloat16], float32: []}
            fast_accumulation: false
      sm_89: &cublaslt_ada
        alignment_bytes: 16
        workspace_bytes: 4194304
        max_extent: 2147483647
        source: cublas_manual
        scale_modes:
          scalar: &cublaslt_scalar {number: 0, block: [-1, -1], dtype: float32, layout: compact, source: cublas_manual}
        products: &cublaslt_plain
          tensorwise: {<<: *fp8, batches: {scales: shared, source: cublas_manual}, source: cublas_manual}
          bf16: {<<: *bf16, source: cublas_manual}
      sm_100: &cublaslt_blackwell
        <<: *cublaslt_ada
        workspace_bytes: 33554432
        scale_modes:
          scalar: *cublaslt_scalar
          mx: {number: 2, block: [1, 32], dtype: float8_e8m0fnu, layout: tiled_128x4, source: cublas_manual}
          vector_16: {number: 1, block: [1, 16], dtype: float8_e4m3fn, layout: tiled_128x4, source: cublas_manual}
        products:
          <<: *cublaslt_plain
          mxfp8:
            <<: *fp8
            scale_modes: [mx, mx]
            multiples: {m: 1, n: 8, k: 32}
            fast_accumulation: false
            batches: {scales: stacked, source: nvmath}
            source: cublas_manual
          # It has no MXFP4, and does not multiply four bits by eight.
          nvfp4:
            <<: *fp8
            scale_modes: [vector_16, vector_16]
            # The manual asks for 8 of N, and PyTorch for 16.
            multiples: {m: 1, n: 16, k: 32}
            type_pairs: [[float4_e2m1fn_x2, float4_e2m1fn_x2]]
            fast_accumulation: false
            source: cublas_manual
      sm_103: *cublaslt_blackwell
      sm_107: *cublaslt_blackwell
      sm_110: *cublaslt_blackwell
      sm_120: *cublaslt_blackwell
      sm_121: *cublaslt_blackwell
    # Cases in which the library reports success and returns wrong numbers.
    faults:
      single_column_with_vector_scales:
        architectures: [sm_90]
        products: [rowwise, blockwise, 1x128_1x128, 128x128_1x128]
        min_n: 2
        source: measured
      # The last k % splits terms are dropped when k // splits is a multiple of the kernel's stage: 64 for BF16, 128 for
      # FP8. The versions, and that Blackwell has it too, are from the release notes.
      algorithm_66_uneven_split_k: &uneven_split
        architectures: [sm_90, sm_100, sm_103]
        since: 12.6.3
        fixed: 13.8.0
        uneven_split: {algorithm: 66, stage: 64}
        source: measured
      algorithm_66_wide_rows: &wide_rows
        architectures: [sm_90, sm_100, sm_103]
        since: 12.6.3
        fixed: 13.3.0
        max_stride_bytes: 2147483647
        source: cuda_release_notes
      # Wrong while any other kernel uses tensor memory, which a caller's other streams may do at any time.
      algorithm_66_beside_other_kernels: &beside_other_kernels
        architectures: [sm_100, sm_103]
        since: 12.8.0
        fixed: 13.3.0
        avoid_algorithm: 66
        source: cuda_release_notes
      # Entries of their own, so that a user's copy of the lists above cannot take these architectures off them.
      algorithm_66_uneven_split_k_on_later_gpus: {<<: *uneven_split, architectures: [sm_107, sm_110]}
      algorithm_66_wide_rows_on_later_gpus: {<<: *wide_rows, architectures: [sm_107, sm_110]}
      algorithm_66_beside_other_kernels_on_later_gpus: {<<: *beside_other_kernels, architectures: [sm_107, sm_110]}
      adding_to_a_very_long_row:
        architectures: [sm_120, sm_121]
        since: 13.6.0
        max_accumulated_extent: 3145680
        source: cuda_release_notes
      nvfp4_ragged_columns:
        architectures: [sm_103]
        products: [nvfp4]
        fixed: 13.3.0
        n_multiple: 64
        source: cuda_release_notes
      # Only its kernels with stages of 768 are wrong.
      nvfp4_algorithm_66:
        architectures: [sm_103, sm_107]
        products: [nvfp4]
        since: 13.5.1
        fixed: 13.8.0
        avoid_algorithm: 66
        source: cuda_release_notes
      # Reads out of bounds.
      one_operand_for_a_batch:
        architectures: [sm_120, sm_121]
        since: 13.1.0
        avoid_broadcast: true
        source: cuda_release_notes
      # The capture is lost. Torch's own streams are not blocking ones.
      heuristic_in_a_capture:
        architectures: [sm_89, sm_90, sm_100, sm_103, sm_107, sm_110, sm_120, sm_121]
        since: 13.5.1
        fixed: 13.7.0
        avoid_blocking_capture: true
        source: cuda_release_notes

  hipblaslt:
    default_version: 1.4.1
    # Streams that share a handle have deadlocked. Each takes 25 MiB outside torch's allocator, and 33 from 1.5.0.
    spare_handles: 1
    # On gfx950 it compiles a kernel for each one that is asked for.
    algorithms_wanted: 1
    targets:
      gfx1200: &hipblaslt_rdna4
        <<: &hipblaslt_target
          # None is documented, so this is caution.
          alignment_bytes: 16
          workspace_bytes: 33554432
          max_extent: 2147483647
          source: hipblaslt_manual
          scale_modes: &hipblaslt_modes
            scalar: {number: 0, block: [-1, -1], dtype: float32, layout: compact, source: hipblaslt_manual}
            outer_vector: {number: 3, block: [1, -1], dtype: float32, layout: compact, source: hipblaslt_manual}
          products: &hipblaslt_products
            tensorwise: &hipblaslt_tensorwise
              batches: {scales: shared, source: hipblaslt_manual}
              <<: &hipblaslt_fp8
                scale_modes: [scalar, scalar]
                since: 1.0.0
                multiples: {m: 1, n: 1, k: 1}
                type_pairs:
                  - [float8_e4m3fn, float8_e4m3fn]
                  - [float8_e4m3fn, float8_e5m2]
                  - [float8_e5m2, float8_e4m3fn]
                  - [float8_e5m2, float8_e5m2]
                outputs: {bfloat16: [bfloat16, float32], float16: [float16, float32], float32: [bfloat16, float32]}
                # How a sum into 16 bits is rounded is not documented.
                accumulates: [float32]
                fast_accumulation: false
                source: hipblaslt_manual
            rowwise: &hipblaslt_rowwise
              <<: *hipblaslt_fp8
              scale_modes: [outer_vector, outer_vector]
              since: 1.1.0
              type_pairs: [[float8_e4m3fn, float8_e4m3fn]]
              outputs: {bfloat16: [bfloat16, float32]}
              accumulates: []
            bf16:
              <<: *hipblaslt_fp8
              scale_modes: null
              type_pairs: [[bfloat16, bfloat16]]
              outputs: {bfloat16: [bfloat16, float32], float32: [float32]}
              source: assumed
        products:
          <<: *hipblaslt_products
          tensorwise:
            <<: *hipblaslt_tensorwise
            batches: {scales: shared, source: hipblaslt_1_2}
            source: hipblaslt_1_2
          rowwise: {<<: *hipblaslt_rowwise, source: hipblaslt_1_2}
      gfx1201: *hipblaslt_rdna4
      gfx942:
        <<: *hipblaslt_target
        products:
          <<: *hipblaslt_products
          tensorwise:
            <<: *hipblaslt_tensorwise
            type_pairs:
              - [float8_e4m3fnuz, float8_e4m3fnuz]
              - [float8_e4m3fnuz, float8_e5m2fnuz]
              - [float8_e5m2fnuz, float8_e4m3fnuz]
              - [float8_e5m2fnuz, float8_e5m2fnuz]
          rowwise: {<<: *hipblaslt_rowwise, since: 1.0.0, type_pairs: [[float8_e4m3fnuz, float8_e4m3fnuz]]}
      gfx950:
        <<: *hipblaslt_target
        workspace_bytes: 67108864
        scale_modes:
          <<: *hipblaslt_modes
          mx: {number: 2, block: [1, 32], dtype: float8_e8m0fnu, layout: compact, source: hipblaslt_manual}
          mx_swizzled:
            {number: 1001, block: [1, 32], dtype: float8_e8m0fnu, layout: tiled_32x8, source: hipblaslt_callers}
        products:
          <<: *hipblaslt_products
          rowwise: {<<: *hipblaslt_rowwise, since: 1.0.0}
          # From ROCm 7.14. Its kernels are built with the library, and `prepare` takes the first of two equal routes.
          mxfp8_swizzled: &hipblaslt_swizzled
            <<: *hipblaslt_fp8
            scale_modes: [mx_swizzled, mx_swizzled]
            since: 1.4.1
            multiples: {m: 32, n: 32, k: 256}
            type_pairs: [[float8_e4m3fn, float8_e4m3fn]]
            outputs: {bfloat16: [], float16: [], float32: []}
            ignores_strides: true
            source: hipblaslt_callers
          mxfp8:
            <<: &hipblaslt_mxfp8
              <<: *hipblaslt_fp8
              scale_modes: [mx, mx]
              multiples: {m: 16, n: 16, k: 128}
              outputs: {bfloat16: [], float16: [], float32: []}
              ignores_strides: true
            tiles: [16, 32, 64, 128]
          mxfp4_swizzled:
            <<: *hipblaslt_swizzled
            type_pairs: [[float4_e2m1fn_x2, float4_e2m1fn_x2]]
            # Transformer Engine found no float16 output for four bits.
            outputs: {bfloat16: [], float32: []}
          mxfp4: &hipblaslt_mxfp4
            <<: *hipblaslt_mxfp8
            type_pairs: [[float4_e2m1fn_x2, float4_e2m1fn_x2]]
            outputs: {bfloat16: [], float32: []}
            tiles: [16, 32, 64, 128, 256]
          mxfp8_mxfp4:
            <<: *hipblaslt_mxfp4
            type_pairs:
              - [float8_e4m3fn, float4_e2m1fn_x2]
              - [float8_e5m2, float4_e2m1fn_x2]
              - [float4_e2m1fn_x2, float8_e4m3fn]
              - [float4_e2m1fn_x2, float8_e5m2]
            tiles: [16, 32, 64, 128]
      gfx1250:
        <<: *hipblaslt_target
        scale_modes:
          <<: *hipblaslt_modes
          mx: {number: 2, block: [1, 32], dtype: float8_e8m0fnu, layout: strips_of_4, source: hipblaslt_inferred}
        products:
          <<: *hipblaslt_products
          rowwise: {<<: *hipblaslt_rowwise, since: 1.4.1}
          # Off, because the library has kernels for two layouts under this mode, and which one runs is in doubt.
          mxfp8:
            <<: *hipblaslt_mxfp8
            enabled: false
            since: 1.4.1
            multiples: {m: 16, n: 16, k: 32}
            type_pairs: [[float8_e4m3fn, float8_e4m3fn]]
            outputs: {bfloat16: [], float32: []}
            source: hipblaslt_inferred
    faults:
      strides_beyond_32_bits:
        architectures: [gfx942, gfx950, gfx1200, gfx1201, gfx1250]
        max_stride_bytes: 2147483647
        source: hipblaslt_manual
      truncated_bfloat16:
        architectures: [gfx950]
        products: [mxfp8, mxfp4, mxfp8_mxfp4]
        avoid_output: bfloat16
        source: hipblaslt_sources
      # Fixed in ROCm 10.1.
      beta_applied_twice:
        architectures: [gfx942, gfx950, gfx1200, gfx1201, gfx1250]
        fixed: 1.5.0
        max_accumulated_extent: 0
        source: hipblaslt_manual
      # Occasional NaN from some of the kernels with a custom main-loop schedule, whose names do not say which.
      early_first_mfma:
        architectures: [gfx950]
        products: [tensorwise, rowwise, bf16]
        fixed: 1.5.0
        avoid_kernel: _CMS_
        source: hipblaslt_manual
      # Writes past the output where N does not fill the last tile, which is up to 256 wide.
      stores_past_the_last_tile:
        architectures: [gfx950]
        products: [mxfp8_swizzled, mxfp4_swizzled]
        fixed: 1.5.0
        n_multiple: 256
        source: hipblaslt_manual
      # The next two are fixed in ROCm 10.2, whose library has the same version as 10.1's.
      long_dimensions:
        architectures: [gfx942]
        fixed: 1.5.1
        max_extent: 262144
        source: hipblaslt_manual
      # The heuristic may answer with a kernel that it found for another bias type, which then drops or misreads the
      # bias. All that add a bias take a float32 one.
      stale_bias_type:
        architectures: [gfx942, gfx950, gfx1200, gfx1201, gfx1250]
        fixed: 1.5.1
        float32_bias: true
        source: hipblaslt_manual
