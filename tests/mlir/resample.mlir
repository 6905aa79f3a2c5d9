// MLIR cannot tile a loop under floordiv, or one that runs backwards. It erases what is not used.
#same = affine_map<(m, n) -> (m, n)>
func.func @resample(%X: tensor<8x9xf32>, %W: tensor<9x9xf32>, %V: tensor<8x9xf32>, %Z: tensor<23x9xf32>) -> tensor<23x9xf32> {
  %empty = tensor.empty() : tensor<23x9xf32>
  %up = linalg.generic {indexing_maps = [affine_map<(m, n) -> (m floordiv 3, 8 - n)>, #same], iterator_types = ["parallel", "parallel"]}
      ins(%X : tensor<8x9xf32>) outs(%empty : tensor<23x9xf32>) {
  ^bb0(%x: f32, %out: f32):
    linalg.yield %x : f32
  } -> tensor<23x9xf32>
  %first = linalg.matmul ins(%X, %W : tensor<8x9xf32>, tensor<9x9xf32>) outs(%V : tensor<8x9xf32>) -> tensor<8x9xf32>
  %unused = linalg.matmul ins(%first, %W : tensor<8x9xf32>, tensor<9x9xf32>) outs(%V : tensor<8x9xf32>) -> tensor<8x9xf32>
  %Y = linalg.matmul ins(%up, %W : tensor<23x9xf32>, tensor<9x9xf32>) outs(%Z : tensor<23x9xf32>) -> tensor<23x9xf32>
  return %Y : tensor<23x9xf32>
}
