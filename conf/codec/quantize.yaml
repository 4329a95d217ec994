name: quantize
bits: 8
