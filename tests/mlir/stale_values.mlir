// A value keeps what was loaded, whatever is stored afterwards.
func.func @stale_values(%A: memref<8xf32>, %B: memref<8xf32>, %F: memref<2xf32>) {
  %first = affine.load %A[0] : memref<8xf32>
  affine.for %i = 0 to 8 {
    %a = affine.load %A[%i] : memref<8xf32>
    %b = affine.load %B[%i] : memref<8xf32>
    %c = arith.addf %b, %first : f32
    affine.store %c, %A[%i] : memref<8xf32>
    affine.store %a, %B[%i] : memref<8xf32>
  }
  %one = arith.constant 1.0 : f32
  %r:2 = affine.for %i = 0 to 8 iter_args(%x = %first, %y = %one) -> (f32, f32) {
    %a = arith.addf %x, %y : f32
    affine.yield %y, %a : f32, f32
  }
  %cell = memref.alloca() : memref<f32>
  affine.store %r#0, %cell[] : memref<f32>
  %back = affine.load %cell[] : memref<f32>
  affine.store %r#1, %cell[] : memref<f32>
  %again = affine.load %cell[] : memref<f32>
  affine.store %back, %F[0] : memref<2xf32>
  affine.store %again, %F[1] : memref<2xf32>
  return
}
