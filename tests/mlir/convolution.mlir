func.func @convolution(%X: tensor<2x13x11x3xf32>, %W: tensor<3x2x3x5xf32>) -> tensor<2x6x9x5xf32> {
  %zero = arith.constant 0.000000e+00 : f32
  %0 = tensor.empty() : tensor<2x6x9x5xf32>
  %1 = linalg.fill ins(%zero : f32) outs(%0 : tensor<2x6x9x5xf32>) -> tensor<2x6x9x5xf32>
  %2 = linalg.conv_2d_nhwc_hwcf {dilations = dense<[1, 2]> : tensor<2xi64>, strides = dense<[2, 1]> : tensor<2xi64>}
      ins(%X, %W : tensor<2x13x11x3xf32>, tensor<3x2x3x5xf32>) outs(%1 : tensor<2x6x9x5xf32>) -> tensor<2x6x9x5xf32>
  return %2 : tensor<2x6x9x5xf32>
}
