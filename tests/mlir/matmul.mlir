func.func @matmul(%A: tensor<24x12xf32>, %B: tensor<12x25xf32>, %C: tensor<24x25xf32>) -> tensor<24x25xf32> {
  %0 = linalg.matmul ins(%A, %B : tensor<24x12xf32>, tensor<12x25xf32>) outs(%C : tensor<24x25xf32>) -> tensor<24x25xf32>
  return %0 : tensor<24x25xf32>
}
