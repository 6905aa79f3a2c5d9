// An operand keeps its value while a result takes its place.
#row = affine_map<(m, k) -> (m)>
#each = affine_map<(m) -> (m)>
func.func @old_operands(%X: tensor<11xf32>, %W: tensor<11x10xf32>) -> tensor<11xf32> {
  %c0 = arith.constant 0 : index
  %double = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel"]} ins(%X : tensor<11xf32>) outs(%X : tensor<11xf32>) {
  ^bb0(%x: f32, %y: f32):
    %s = arith.addf %x, %y : f32
    linalg.yield %s : f32
  } -> tensor<11xf32>
  %head = tensor.extract %double[%c0] : tensor<11xf32>
  %empty = tensor.empty() : tensor<11xf32>
  %heads = linalg.fill ins(%head : f32) outs(%empty : tensor<11xf32>) -> tensor<11xf32>
  %square = linalg.generic {indexing_maps = [#each], iterator_types = ["parallel"]} outs(%double : tensor<11xf32>) {
  ^bb0(%x: f32):
    %s = arith.mulf %x, %x : f32
    linalg.yield %s : f32
  } -> tensor<11xf32>
  %Y = linalg.generic {indexing_maps = [#row, affine_map<(m, k) -> (m, k)>, #row, #row], iterator_types = ["parallel", "reduction"]}
      ins(%square, %W, %heads : tensor<11xf32>, tensor<11x10xf32>, tensor<11xf32>) outs(%square : tensor<11xf32>) {
  ^bb0(%x: f32, %w: f32, %h: f32, %sum: f32):
    %p = math.fma %x, %w, %h : f32
    %s = arith.addf %sum, %p : f32
    linalg.yield %s : f32
  } -> tensor<11xf32>
  return %Y : tensor<11xf32>
}
