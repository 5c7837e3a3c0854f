//! Text as people type and save it, and what they are told when it is wrong.

use bufferry_shape::{Layout, ParseErrorKind, Shape};

use crate::shape;

#[test]
fn spacing_line_ends_comments_and_a_byte_order_mark_do_not_matter() {
    let expected = shape("(f32[2,<=3]{0,1:T(2,2)S(1)}, token[])");
    for text in [
        "(f32[2,<=3]{0,1:T(2,2)S(1)},token[])",
        " ( f32 [ 2 , <= 3 ] { 0 , 1 : T ( 2 , 2 ) S ( 1 ) } , token [ ] ) ",
        "\u{feff}(f32[2,<=3]{0,1:T(2,2)S(1)},\r\n\ttoken[])\r\n\r\n",
        "// weights\r(f32[2,\u{a0}<=3]{0,1:T(2,2)S(1)},\rtoken[]) // no line end",
        "/**/(f32[2/* ], * / é */,<=3]{0,1:T(2,2)S(1)}, /*index=7*/token[])",
    ] {
        assert_eq!(shape(text), expected, "{text:?}");
    }
}

#[test]
fn attributes_at_their_defaults_are_dropped() {
    assert_eq!(shape("f32[2,3]{1,0:D(D,D)L(1)E(0)S(0)M(0)}"), shape("f32[2,3]"));
}

#[test]
fn a_scalars_layout_reads_back_on_its_own() {
    assert_eq!(Layout::row_major(0).to_string().parse(), Ok(Layout::row_major(0)));
}

#[test]
fn every_fifth_element_of_a_tuple_is_marked() {
    let tuple = Shape::tuple(vec![shape("u8[1]"); 6]).unwrap();
    let expected = "(u8[1], u8[1], u8[1], u8[1], u8[1], /*index=5*/u8[1])";
    assert_eq!(tuple.without_layout().to_string(), expected);
}

#[test]
fn an_error_gives_the_column_the_cause_and_the_right_spelling() {
    for (text, column, message) in [
        ("F32[2]", 1, "unknown element type `F32`; write `f32`"),
        ("float32[2]", 1, "unknown element type `float32`; write `f32`"),
        ("(u8[], bfloat16[2])", 8, "write `bf16`"),
        ("int64[2]", 1, "write `s64`"),
        ("bool[2]", 1, "write `pred`"),
        ("float8_e4m3fn[2]", 1, "write `f8e4m3fn`"),
        ("s3[2]", 1, "the types are pred, s1, s2"),
        ("Token[]", 1, "a name in lower case"),
        ("f32[2;3]", 6, "expected `,` or `]`, as in f32[2,3], found `;`"),
        ("f32[2x3]", 6, "as in f32[2,3], found `x3`"),
        ("f32(2)", 4, "expected `[`"),
        ("f32[2,]", 7, "expected a dimension (N, <=N or ?), found `]`"),
        ("f32[-1]", 5, "must be between 0 and"),
        ("f32[99999999999999999999]", 5, "must be between 0 and"),
        ("f64[2147483648,1073741824]", 1, "overflows"),
        ("f32[2], s32[]", 7, "a tuple needs parentheses"),
        ("(f32[2]", 8, "found the end of the text"),
        ("", 1, "expected a shape such as f32[2,3]"),
        ("f32[2] /* open", 8, "never closed"),
        ("token[1]", 7, "have no dimensions"),
        ("f32[]{}", 7, "expected a dimension number"),
        ("f32[2,3]{0,0}", 9, "must name each dimension below 2 once"),
        ("f32[2]{0:S(1)T(2)}", 14, "misplaced `T`"),
        ("f32[2]{0:T(2,*)}", 11, "end in a number"),
        ("f32[2]{0:L(0)}", 7, "attribute L is out of range"),
        // XLA accepts these four.
        ("f32[2]{0:D(C)}", 12, "sparse"),
        ("f32[2]{0:S(-1)}", 12, "a memory space must be between 0 and"),
        ("s4[2]{0:E}", 10, "expected `(`"),
        ("f32[2]{0:T(8}", 13, "expected `,` or `)`, as in T(8,128), found `}`"),
    ] {
        let error = text.parse::<Shape>().unwrap_err();
        assert_eq!((error.line, error.column), (1, column), "{text}: {error}");
        assert!(error.to_string().contains(message), "{text}: {error}");
    }
}

#[test]
fn positions_count_lines_of_any_ending_and_characters_not_bytes() {
    for line_end in ["\n", "\r\n", "\r"] {
        let text = format!("\u{feff}({line_end}f32[],{line_end}/*é*/ x[])");
        let error = text.parse::<Shape>().unwrap_err();
        assert_eq!((error.line, error.column, &text[error.offset..]), (3, 7, "x[])"));
    }
}

#[test]
fn a_leading_zero_is_refused_wherever_a_number_stands() {
    for text in [
        "f32[32,@000,768]",
        "f32[1,@024]",
        "f32[<=@08]",
        "f32[2,3]{1,@00}",
        "f32[2]{0:T(1,@024)}",
        "f32[2]{0:L(@02)}",
        "s4[2]{0:E(@04)}",
        "f32[2]{0:S(@01)}",
        "f32[2]{0:SC(@00:1)}",
        "f32[2048]{0:SC(0:1,@024)}",
        "f32[<=2]{0:M(@08)}",
    ] {
        let error = text.replace('@', "").parse::<Shape>().unwrap_err();
        assert_eq!(Some(error.offset), text.find('@'), "{text}: {error}");
        assert!(error.to_string().contains("thousands separators"), "{text}: {error}");
    }
    assert_eq!(shape("f32[32,0,100]").as_array().unwrap().dimensions(), [32, 0, 100]);
}

#[test]
fn a_name_that_libraries_disagree_on_gets_both_types_and_no_suggestion() {
    for (names, types) in [
        ("F8_E4M3 F8E4M3 fp8_e4m3 float8_e4m3 float8_e4m3_t", ["f8e4m3fn", "f8e4m3"]),
        ("float", ["f32", "f64"]),
        ("int int_", ["s32", "s64"]),
        ("i1", ["pred", "s8"]),
        ("i2", ["s2", "s16"]),
        ("i4", ["s4", "s32"]),
        ("i8", ["s8", "s64"]),
        ("Complex64", ["c64", "c128"]),
    ] {
        for name in names.split(' ') {
            let error = format!("{name}[1]").parse::<Shape>().unwrap_err();
            let message = error.to_string();
            assert!(types.iter().all(|name| message.contains(&format!("`{name}` for"))), "{error}");
            assert!(matches!(*error.kind, ParseErrorKind::UnknownType { suggestion: None, .. }));
        }
    }
}

#[test]
fn a_byte_order_mark_is_passed_over_only_at_the_start() {
    let error = "f32[2,\u{feff}3]".parse::<Shape>().unwrap_err().to_string();
    assert!(error.ends_with(r"found `\u{feff}`"), "{error}");
}

#[test]
fn an_element_that_starts_as_the_one_before_is_read_to_its_end() {
    let children = ["u8[2,3]", "u8[2,3]", "u8[2,3]{0,1}", "(u8[]) ", "(u8[]) ", "(u8[],u8[])"];
    let expected = Shape::tuple(children.map(shape)).unwrap();
    assert_eq!(shape(&format!("({})", children.join(","))), expected);
}
