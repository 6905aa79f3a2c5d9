func.func @integers(%A: memref<16xi32>, %B: memref<16xi8>, %T: memref<4xf32>, %R: memref<12x16xi32>, %F: memref<4x16xf32>) {
  %three = arith.constant 3 : i32
  %minus = arith.constant -3 : i32
  affine.for %i = 0 to 16 {
    %a = affine.load %A[%i] : memref<16xi32>
    %b = affine.load %B[%i] : memref<16xi8>
    %0 = arith.divsi %a, %three : i32
    %1 = arith.remsi %a, %minus : i32
    %2 = arith.floordivsi %a, %minus : i32
    %3 = arith.ceildivsi %a, %three : i32
    %4 = arith.divui %a, %three : i32
    %5 = arith.shrui %a, %three : i32
    %6 = arith.shrsi %a, %three : i32
    %7 = arith.extui %b : i8 to i32
    %square = arith.muli %b, %b : i8
    %cube = arith.muli %square, %square : i8
    %8 = arith.extsi %cube : i8 to i32
    %below = arith.cmpi ult, %a, %three : i32
    %9 = arith.extsi %below : i1 to i32
    %10 = arith.maxui %a, %three : i32
    %place = arith.index_cast %i : index to i32
    %shifted = arith.addi %place, %minus : i32
    %11 = arith.divsi %shifted, %three : i32
    affine.store %0, %R[0, %i] : memref<12x16xi32>
    affine.store %1, %R[1, %i] : memref<12x16xi32>
    affine.store %2, %R[2, %i] : memref<12x16xi32>
    affine.store %3, %R[3, %i] : memref<12x16xi32>
    affine.store %4, %R[4, %i] : memref<12x16xi32>
    affine.store %5, %R[5, %i] : memref<12x16xi32>
    affine.store %6, %R[6, %i] : memref<12x16xi32>
    affine.store %7, %R[7, %i] : memref<12x16xi32>
    affine.store %8, %R[8, %i] : memref<12x16xi32>
    affine.store %9, %R[9, %i] : memref<12x16xi32>
    affine.store %10, %R[10, %i] : memref<12x16xi32>
    affine.store %11, %R[11, %i] : memref<12x16xi32>
    %f0 = arith.uitofp %b : i8 to f32
    %f1 = arith.sitofp %a : i32 to f32
    %low = arith.andi %a, %three : i32
    %at = arith.index_cast %low : i32 to index
    %f2 = memref.load %T[%at] : memref<4xf32>
    %f3 = arith.select %below, %f0, %f2 : f32
    affine.store %f0, %F[0, %i] : memref<4x16xf32>
    affine.store %f1, %F[1, %i] : memref<4x16xf32>
    affine.store %f2, %F[2, %i] : memref<4x16xf32>
    affine.store %f3, %F[3, %i] : memref<4x16xf32>
  }
  return
}
