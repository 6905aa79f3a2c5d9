func.func @nans(%X: memref<16xf32>, %Y: memref<16xf32>, %R: memref<6x16xf32>) {
  affine.for %i = 0 to 16 {
    %x = affine.load %X[%i] : memref<16xf32>
    %y = affine.load %Y[%i] : memref<16xf32>
    %root = math.sqrt %x : f32
    %0 = arith.maxnumf %root, %y : f32
    %1 = arith.minimumf %root, %y : f32
    %c2 = arith.cmpf ult, %root, %y : f32
    %c3 = arith.cmpf one, %root, %y : f32
    %c4 = arith.cmpf uno, %root, %y : f32
    %2 = arith.uitofp %c2 : i1 to f32
    %3 = arith.uitofp %c3 : i1 to f32
    %4 = arith.uitofp %c4 : i1 to f32
    %5 = arith.remf %x, %y : f32
    affine.store %0, %R[0, %i] : memref<6x16xf32>
    affine.store %1, %R[1, %i] : memref<6x16xf32>
    affine.store %2, %R[2, %i] : memref<6x16xf32>
    affine.store %3, %R[3, %i] : memref<6x16xf32>
    affine.store %4, %R[4, %i] : memref<6x16xf32>
    affine.store %5, %R[5, %i] : memref<6x16xf32>
  }
  return
}
