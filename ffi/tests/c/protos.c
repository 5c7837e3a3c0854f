// XLA's protos. tests/xla_vectors compares their bytes with XLA's.

#include "support.h"

static void a_shape_goes_through_its_proto(void) {
    const char *text = "(bf16[16,256]{1,0:T(8,128)(2,1)}, token[])";
    BufferryBytes *proto;
    BufferryShape *shape;
    size_t size;
    OK(bufferry_shape_to_proto(shape_of(text), &proto));
    const void *data = bufferry_bytes_data(proto, &size);
    OK(bufferry_shape_from_proto(data, size, &shape));
    CHECK(is_shape(shape, text) && data == bufferry_bytes_data(proto, NULL));
    INVALID(bufferry_shape_from_proto(data, size - 1, &shape), "cut off");
    NULL_ARGUMENT(bufferry_shape_from_proto(NULL, 1, &shape), "data");
    bufferry_bytes_free(proto);
    NULL_ARGUMENT(bufferry_shape_to_proto(NULL, &proto), "shape");
    CHECK(bufferry_bytes_data(proto, &size) == NULL && size == 0);
}

static void a_strided_literal_goes_through_its_proto(void) {
    int32_t values[] = {1, 2, 3, 4, 5};
    BufferryLeaf odd = SIZED(BufferryLeaf, .data = values, .size = sizeof values, .byte_strides = (ptrdiff_t[]){8});
    BufferryLiteral *literal = LITERAL("s32[3]", odd), view = SIZED(BufferryLiteral, 0);
    BufferryBytes *proto;
    BufferryOwnedLiteral *owned, *none;
    size_t size;
    OK(bufferry_literal_to_proto(literal, &proto));
    const void *data = bufferry_bytes_data(proto, &size);
    OK(bufferry_owned_literal_from_proto(data, size, &owned));
    INVALID(bufferry_owned_literal_from_proto(data, size - 1, &none), "cut off");
    bufferry_bytes_free(proto);
    OK(bufferry_owned_literal_view(owned, &view));
    CHECK(view.leaves->size == 12 && !memcmp(view.leaves->data, (int32_t[]){1, 3, 5}, 12));
    bufferry_owned_literal_free(owned);

    literal->cast = BUFFERRY_F16;
    INVALID(bufferry_literal_to_proto(literal, &proto), "`literal.cast`");
    BufferryLeaf repeated = SIZED(BufferryLeaf, .data = values, .size = 1, .byte_strides = (ptrdiff_t[]){0});
    FAILS(bufferry_literal_to_proto(LITERAL("u8[3000000000]", repeated), &proto), BUFFERRY_UNSUPPORTED, "2 GiB");
}

const Test protos[] = {a_shape_goes_through_its_proto, a_strided_literal_goes_through_its_proto, NULL};
