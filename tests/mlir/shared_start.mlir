// Tensors are values: an operand that is used again must outlive the result that starts from it.
#same = affine_map<(i, j) -> (i, j)>
#turned = affine_map<(i, j) -> (j, i)>
func.func @shared_start(%A: tensor<9x9xf32>, %C: tensor<9x9xf32>) -> (tensor<9x9xf32>, tensor<9x9xf32>, f32) {
  %0 = linalg.matmul ins(%A, %C : tensor<9x9xf32>, tensor<9x9xf32>) outs(%C : tensor<9x9xf32>) -> tensor<9x9xf32>
  %1:2 = linalg.generic {indexing_maps = [#turned, #same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%0 : tensor<9x9xf32>) outs(%0, %C : tensor<9x9xf32>, tensor<9x9xf32>) {
  ^bb0(%t: f32, %x: f32, %c: f32):
    %j = linalg.index 1 : index
    %n = arith.index_cast %j : index to i32
    %f = arith.sitofp %n : i32 to f32
    %a = arith.addf %t, %c : f32
    %b = arith.mulf %x, %f : f32
    linalg.yield %a, %b : f32, f32
  } -> (tensor<9x9xf32>, tensor<9x9xf32>)
  %c2 = arith.constant 2 : index
  %one = tensor.extract %0[%c2, %c2] : tensor<9x9xf32>
  return %1#0, %1#1, %one : tensor<9x9xf32>, tensor<9x9xf32>, f32
}
