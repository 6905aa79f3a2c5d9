#all = affine_map<(m, n) -> (m, n)>
func.func @dense(%X: tensor<?x12xf16>, %W: tensor<12x25xf16>, %bias: tensor<25xf32>) -> tensor<?x25xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %X, %c0 : tensor<?x12xf16>
  %empty = tensor.empty(%rows) : tensor<?x25xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x25xf32>) -> tensor<?x25xf32>
  %sum = linalg.matmul ins(%X, %W : tensor<?x12xf16>, tensor<12x25xf16>) outs(%start : tensor<?x25xf32>) -> tensor<?x25xf32>
  %Y = linalg.generic {indexing_maps = [#all, affine_map<(m, n) -> (n)>, #all], iterator_types = ["parallel", "parallel"]}
      ins(%sum, %bias : tensor<?x25xf32>, tensor<25xf32>) outs(%empty : tensor<?x25xf32>) {
  ^bb0(%s: f32, %b: f32, %out: f32):
    %t = arith.addf %s, %b : f32
    %r = arith.maximumf %t, %zero : f32
    linalg.yield %r : f32
  } -> tensor<?x25xf32>
  return %Y : tensor<?x25xf32>
}
