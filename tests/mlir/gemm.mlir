// A scalar carried by the loop, as Polygeist writes it.
module attributes {llvm.data_layout = "e-m:e"} {
  func.func @gemm(%n: i32, %alpha: f32, %A: memref<?x9xf32>, %B: memref<9x6xf32>, %C: memref<?x6xf32>) {
    %zero = arith.constant 0.0 : f32
    %rows = arith.index_cast %n : i32 to index
    affine.for %i = 0 to %rows {
      affine.for %j = 0 to 6 {
        %sum = affine.for %k = 0 to 9 iter_args(%acc = %zero) -> (f32) {
          %a = affine.load %A[%i, %k] : memref<?x9xf32>
          %b = affine.load %B[%k, %j] : memref<9x6xf32>
          %p = arith.mulf %a, %b fastmath<fast> : f32
          %s = arith.addf %acc, %p : f32
          affine.yield %s : f32
        }
        %c = affine.load %C[%i, %j] : memref<?x6xf32>
        %r = math.fma %alpha, %sum, %c : f32
        affine.store %r, %C[%i, %j] : memref<?x6xf32>
      }
    }
    return
  }
}
