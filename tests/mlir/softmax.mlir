#both = affine_map<(d0, d1) -> (d0, d1)>
#row = affine_map<(d0, d1) -> (d0)>
#reduce = {indexing_maps = [#both, #row], iterator_types = ["parallel", "reduction"]}
func.func @softmax(%X: tensor<10x21xf32>) -> tensor<10x21xf32> {
  %least = arith.constant 0xFF800000 : f32
  %zero = arith.constant 0.0 : f32
  %rows = tensor.empty() : tensor<10xf32>
  %whole = tensor.empty() : tensor<10x21xf32>
  %low = linalg.fill ins(%least : f32) outs(%rows : tensor<10xf32>) -> tensor<10xf32>
  %top = linalg.generic #reduce ins(%X : tensor<10x21xf32>) outs(%low : tensor<10xf32>) {
  ^bb0(%x: f32, %m: f32):
    %0 = arith.maximumf %x, %m : f32
    linalg.yield %0 : f32
  } -> tensor<10xf32>
  %E = linalg.generic {indexing_maps = [#both, #row, #both], iterator_types = ["parallel", "parallel"]}
      ins(%X, %top : tensor<10x21xf32>, tensor<10xf32>) outs(%whole : tensor<10x21xf32>) {
  ^bb0(%x: f32, %m: f32, %out: f32):
    %0 = arith.subf %x, %m : f32
    %1 = math.exp %0 : f32
    linalg.yield %1 : f32
  } -> tensor<10x21xf32>
  %none = linalg.fill ins(%zero : f32) outs(%rows : tensor<10xf32>) -> tensor<10xf32>
  %total = linalg.generic #reduce ins(%E : tensor<10x21xf32>) outs(%none : tensor<10xf32>) {
  ^bb0(%x: f32, %s: f32):
    %0 = arith.addf %x, %s : f32
    linalg.yield %0 : f32
  } -> tensor<10xf32>
  %Y = linalg.generic {indexing_maps = [#both, #row, #both], iterator_types = ["parallel", "parallel"]}
      ins(%E, %total : tensor<10x21xf32>, tensor<10xf32>) outs(%whole : tensor<10x21xf32>) {
  ^bb0(%x: f32, %s: f32, %out: f32):
    %0 = arith.divf %x, %s : f32
    linalg.yield %0 : f32
  } -> tensor<10x21xf32>
  return %Y : tensor<10x21xf32>
}
