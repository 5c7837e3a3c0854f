//! Programs that must not compile. Each is a sound program plus one line, and the sound one is built too, so that
//! none can fail for another reason. A nightly rustdoc also checks the error's code.

macro_rules! rules {
    ($($name:ident: $code:literal { $before:literal, wrong: $wrong:literal, $after:literal })*) => {$(
        #[doc = concat!("```no_run\n", program!($before, "", $after), "```\n")]
        #[doc = concat!("```compile_fail,", $code, "\n", program!($before, $wrong, $after), "```")]
        mod $name {}
    )*};
}

macro_rules! program {
    ($($line:literal),*) => {
        concat!(
            "use bufferry::*;\n",
            "let manager = TransferManager::new(Device::open(Platform::Host, 0)?);\n",
            "let (mut data, mut buffer) = (vec![0u8; 4], manager.allocate(&\"u8[4]\".parse()?)?);\n",
            $($line, "\n",)*
            "Ok::<(), Error>(())\n",
        )
    };
}

rules! {
    a_source_is_not_written_before_its_upload: "E0502" {
        "let source = Source::from(Literal::array(&data, [4])?);",
        wrong: "data[0] = 1;",
        "manager.to_device(source)?; data[0] = 2;"
    }
    a_scoped_source_is_not_written_in_flight: "E0502" {
        "manager.scope(\"\", |scope| { scope.to_device(Literal::array(&data, [4])?)?;",
        wrong: "data[0] = 1;",
        "Ok(()) })?; data[0] = 2;"
    }
    a_scoped_source_is_not_freed_behind_a_forgotten_handle: "E0505" {
        "let held = &data; manager.scope(\"\", |scope| {
            std::mem::forget(scope.to_device_into(Literal::array(held, [4])?, &mut buffer)?);",
        wrong: "drop(data);",
        "Ok(()) })?;"
    }
    a_scope_does_not_borrow_its_own_locals: "E0597" {
        "manager.scope(\"\", |scope| { let local = [0u8; 4]; manager.to_device(Literal::array(&local, [4])?)?;",
        wrong: "scope.to_device(Literal::array(&local, [4])?)?;",
        "Ok(()) })?;"
    }
    a_scoped_destination_is_not_read_before_the_scope_ends: "E0502" {
        "manager.scope(\"\", |scope| { scope.from_device_into(&buffer, LiteralMut::array(&mut data, [4])?)?.wait()?;",
        wrong: "let early = data[0];",
        "Ok(()) })?; let late = data[0];"
    }
    two_downloads_do_not_share_a_destination: "E0499" {
        "manager.scope(\"\", |scope| { scope.from_device_into(&buffer, LiteralMut::array(&mut data, [4])?)?;",
        wrong: "scope.from_device_into(&buffer, LiteralMut::array(&mut data, [4])?)?;",
        "Ok(()) })?;"
    }
    a_scope_does_not_escape: "E0521" {
        "let mut escaped: Option<&Scope<'_, '_>> = None; manager.scope(\"\", |scope| {",
        wrong: "escaped = Some(scope);",
        "Ok(()) })?;"
    }
    an_owned_source_borrows_only_from_its_owner: "E0597" {
        "Source::owned(vec![0u8; 4], |owner| { let mut bytes = &owner[..];",
        wrong: "bytes = &data[..];",
        "Ok(Literal::array(bytes, [4])?) })?;"
    }
    an_owned_sources_literal_does_not_outlive_it: "E0505" {
        "let source = Source::owned(data, |data| Ok(Literal::array(data, [4])?))?;
        let literal = source.literal().clone();",
        wrong: "manager.to_device(source)?;",
        "manager.to_device(literal)?;"
    }
    a_buffer_is_not_written_while_a_view_reads_it: "E0502" {
        "let view = buffer.as_view();",
        wrong: "manager.to_device_into(Literal::array(&data, [4])?, &mut buffer)?;",
        "manager.from_device(view)?;"
    }
    a_buffer_is_not_copied_over_itself: "E0502" {
        "manager.copy(&buffer).to(&manager)?;",
        wrong: "manager.copy(&buffer).over(&manager, &mut buffer)?;",
        ""
    }
    a_buffer_is_not_read_while_a_split_part_is_alive: "E0502" {
        "let parts = BufferViewMut::from(&mut buffer).split(&[Region::slice(0, 0..2)])?;",
        wrong: "buffer.region(&Region::slice(0, 2..4))?;",
        "drop(parts); buffer.region(&Region::slice(0, 2..4))?;"
    }
    a_buffer_is_not_written_while_a_split_part_is_alive: "E0499" {
        "let parts = BufferViewMut::from(&mut buffer).split(&[Region::slice(0, 0..2)])?;",
        wrong: "buffer.region_mut(&Region::slice(0, 0..2))?;",
        "drop(parts); buffer.region_mut(&Region::slice(0, 0..2))?;"
    }
    a_split_part_does_not_outlive_its_buffer: "E0505" {
        "let mut parts = BufferViewMut::from(&mut buffer).split(&[Region::slice(0, 0..4)])?;",
        wrong: "drop(buffer);",
        "manager.to_device_into(Literal::array(&data, [4])?, parts.remove(0))?;"
    }
    a_view_is_not_split_twice_at_once: "E0499" {
        "let (mut view, half) = (BufferViewMut::from(&mut buffer), [Region::slice(0, 0..2)]);
        let parts = BufferViewMut::from(&mut view).split(&half)?;",
        wrong: "BufferViewMut::from(&mut view).split(&half)?;",
        "drop(parts); view.split(&half)?;"
    }
    a_split_part_has_one_writer: "E0499" {
        "let mut part = BufferViewMut::from(&mut buffer).split(&[Region::slice(0, 0..2)])?.remove(0);
        std::thread::scope(|scope| { scope.spawn(|| drop(BufferViewMut::from(&mut part)));",
        wrong: "scope.spawn(|| drop(BufferViewMut::from(&mut part)));",
        "});"
    }
    a_split_part_is_not_copied_over_itself: "E0502" {
        "let halves = [Region::slice(0, 0..2), Region::slice(0, 2..4)];
        let [mut first, mut second] = BufferViewMut::from(&mut buffer).split(&halves)?.try_into().unwrap();",
        wrong: "manager.copy(&first).over(&manager, &mut first)?;",
        "manager.copy(&first).over(&manager, &mut second)?;"
    }
    a_literal_is_not_read_while_its_region_is_written: "E0502" {
        "let half = LiteralMut::array(&mut data, [4])?.region(&Region::slice(0, 0..2))?;",
        wrong: "let early = data[3];",
        "manager.download(buffer.region(&Region::slice(0, 0..2))?, half).wait()?; let late = data[3];"
    }
    a_shared_buffer_is_not_donated: "E0596" {
        "let (shared, stream) = (std::sync::Arc::new(buffer), manager.device().create_stream(Priority::Default)?);
        let mut launch = manager.launch(&stream)?; launch.read(&*shared)?;",
        wrong: "launch.donate(&mut *shared)?;",
        ""
    }
    a_kernel_keeps_no_operand: "E0521" {
        "let (sender, stream) = (std::sync::mpsc::channel::<&[u8]>().0, manager.device().create_stream(Priority::Default)?);
        manager.launch(&stream)?.run(move |inputs, _| { _ = sender.send(&[]);",
        wrong: "_ = sender.send(inputs[0]);",
        "})?;"
    }
    committing_raw_addresses_is_unsafe: "E0133" {
        "let launch = manager.launch(&manager.device().create_stream(Priority::Default)?)?;",
        wrong: "launch.commit()?;",
        ""
    }
}
