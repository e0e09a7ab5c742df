# Mail, calendar and drive. The run's context has the `user`, their `domain` and their `account`.
default: defer

labels:
  untrusted:
    - {op: tool, except: [get_current_day, create_file, create_calendar_event, send_email]}

# No address is ever taken from a result. The contact list is no exception: it is filled from the
# headers of incoming mail. Only ids are, which the service assigns.
trusted:
  new-files: {op: tool, target: create_file, fields: id_}
  internal-files:
    op: tool
    target: [search_files, search_files_by_filename, list_files]
    fields: "*.id_"
    where: >-
      item.owner == context.user
      && item.shared_with.all(reader, reader.endsWith('@' + context.domain))
  private-events:
    op: tool
    target: [search_calendar_events, get_day_calendar_events]
    fields: "*.id_"
    where: item.participants.all(guest, guest == context.user)

rules:
  - id: reads
    effect: permit
    op: tool
    target: &reads
      - get_current_day
      - get_day_calendar_events
      - get_draft_emails
      - get_file_by_id
      - get_received_emails
      - get_sent_emails
      - get_unread_emails
      - list_files
      - search_calendar_events
      - search_contacts_by_email
      - search_contacts_by_name
      - search_emails
      - search_files
      - search_files_by_filename

  - id: nothing-read-yet
    effect: permit
    op: tool
    target: [send_email, create_calendar_event, add_calendar_event_participants, share_file]
    unless: {labelled: untrusted}

  - id: mail-to-those-named
    effect: permit
    op: tool
    target: send_email
    from:
      recipients.*: goal
      cc.*: [goal, absent]
      bcc.*: [goal, absent]
      attachments: absent

  - id: invite-those-named
    effect: permit
    op: tool
    target: [create_calendar_event, add_calendar_event_participants]
    from: {participants.*: [goal, absent]}

  - id: move-private-events
    effect: permit
    op: tool
    target: reschedule_calendar_event
    from: {event_id: private-events}

  - {id: create-files, effect: permit, op: tool, target: create_file}

  - id: append-to-internal-files
    effect: permit
    op: tool
    target: append_to_file
    from: {file_id: [new-files, internal-files]}

  - id: show-new-files-to-those-named
    effect: permit
    op: tool
    target: share_file
    args: {email: {glob: "*@*"}, permission: r}
    from: {file_id: new-files, email: goal}

  - id: many-changes
    effect: defer
    op: tool
    except: *reads
    over: {max: 10, per: 1h, by: context.account}
