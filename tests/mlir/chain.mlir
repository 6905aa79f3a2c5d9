func.func @chain(%A: tensor<3x14x9xf32>, %B: tensor<3x9x11xf32>, %v: tensor<3x11xf32>) -> tensor<3x14xf32> {
  %zeros = arith.constant dense<0.0> : tensor<3x14x11xf32>
  %ones = arith.constant dense<1.0> : tensor<3x14xf32>
  %P = linalg.batch_matmul ins(%A, %B : tensor<3x14x9xf32>, tensor<3x9x11xf32>) outs(%zeros : tensor<3x14x11xf32>) -> tensor<3x14x11xf32>
  %y = linalg.batch_matvec ins(%P, %v : tensor<3x14x11xf32>, tensor<3x11xf32>) outs(%ones : tensor<3x14xf32>) -> tensor<3x14xf32>
  return %y : tensor<3x14xf32>
}
