//! NVTX ranges, with a library that prints what it is told and with none.

use std::process::Command;
use std::{env, fs};

use bufferry_backend::nvtx;

const LIBRARY: &str = r#"#include <stdio.h>
    unsigned long long nvtxRangeStartA(const char *label) { printf("start <%s>\n", label); return 41; }
    void nvtxRangeEnd(unsigned long long id) { printf("end <%llu>\n", id); }"#;

#[test]
fn ranges_reach_a_library_that_is_present() {
    let folder = env::temp_dir().join(format!("bufferry-nvtx-{}", std::process::id()));
    let compile = |child: &mut Command| {
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("nvtx.c"), LIBRARY).unwrap();
        let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
        cc.args(["-shared", "-fPIC", "-o", "libnvToolsExt.so.1", "nvtx.c"]).current_dir(&folder);
        assert!(cc.status().expect("this test needs a C compiler").success());
        child.env("LD_LIBRARY_PATH", &folder);
    };
    let body = || {
        assert!(nvtx::is_active());
        drop(nvtx::range(|| "up\0load".into()));
    };
    if let Some(output) = stand_in::rerun(compile, body) {
        fs::remove_dir_all(&folder).unwrap();
        assert!(output.contains("start <up load>\nend <41>\n"), "{output}");
    }
}

#[test]
fn a_label_is_built_only_for_a_library() {
    let mut built = false;
    drop(nvtx::range(|| {
        built = true;
        String::new()
    }));
    assert_eq!(built, nvtx::is_active());
}
